"""Writes the answered rows in the format that an ending names."""

from pathlib import Path

from ftlaunch.findings import Finding, refuse
from ftlaunch.prediction.tables.answered import AnsweredTable
from ftlaunch.prediction.tables.delimited import write_delimited
from ftlaunch.prediction.tables.json_files import write_json_rows

ENDINGS = (".csv", ".tsv", ".jsonl", ".json", ".parquet", ".xlsx")
WORKBOOK_ROWS = 2**20 - 1
WORKBOOK_COLUMNS = 2**14
MANY_COLUMNS = 1000
EMPTY_CELLS_PER_VALUE = 100


def check_fits(table: AnsweredTable, ending: str) -> None:
    """Refuses, before any row is answered, a table that the format cannot hold."""
    columns = len(table.columns)
    if ending == ".xlsx" and table.row_count > WORKBOOK_ROWS:
        message = f"there are {table.row_count:,} rows, and a workbook takes {WORKBOOK_ROWS:,}"
        raise refuse("usage", message, "write a .csv or .parquet file")
    if ending == ".xlsx" and columns > WORKBOOK_COLUMNS:
        message = f"there are {columns:,} columns, and a workbook takes {WORKBOOK_COLUMNS:,}"
        raise refuse("usage", message, "write a .csv or .jsonl file")
    is_sparse = columns > MANY_COLUMNS and columns * table.row_count > EMPTY_CELLS_PER_VALUE * table.cell_count
    if is_sparse and ending not in (".json", ".jsonl"):
        message = f"the rows have {columns:,} different keys, so a table of them would be huge and nearly empty"
        raise refuse("usage", message, "write a .jsonl file")


def write_table(path: Path, table: AnsweredTable, ending: str) -> list[Finding]:
    if ending in (".csv", ".tsv"):
        return write_delimited(path, table, ending)
    if ending == ".parquet":
        from ftlaunch.prediction.tables.parquet import write_parquet  # pyarrow and openpyxl are slow to import.

        write_parquet(path, table)
    elif ending == ".xlsx":
        from ftlaunch.prediction.tables.workbooks import write_workbook

        write_workbook(path, table)
    else:
        write_json_rows(path, table, as_lines=ending == ".jsonl")
    return []
