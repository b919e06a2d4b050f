"""Writes rows in the format that a file's ending names, without holding them in memory."""

import csv
import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ftlaunch.data.rows import BadRow, as_text
from ftlaunch.findings import refuse

Rows = Callable[[], Iterator[dict[str, Any]]]
"""Gives the rows, as often as it is called."""
WORKBOOK_ROWS, WORKBOOK_CELL = 2**20 - 1, 2**15 - 1
PARQUET_ROWS = 8192
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?%?|[+-]", re.IGNORECASE)
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _text(value: Any) -> str:
    try:
        return as_text(value)
    except BadRow:
        return str(value.hex())


def _inert(value: Any) -> str:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    text = _text(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text.strip()) else text


def _write_delimited(path: Path, columns: list[str], rows: Rows, delimiter: str = ",") -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(map(_inert, columns))
        writer.writerows([_inert(row.get(name)) for name in columns] for row in rows())


def _json(row: dict[str, Any]) -> str:
    finite = {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in row.items()}
    return json.dumps(finite, ensure_ascii=False, default=_text)


def _write_json_lines(path: Path, _columns: list[str], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(_json(row) + "\n" for row in rows())


def _write_json(path: Path, _columns: list[str], rows: Rows) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        file.writelines(("," if number else "[") + "\n" + _json(row) for number, row in enumerate(rows()))
        file.write("\n]\n")


def _write_workbook(path: Path, columns: list[str], rows: Rows) -> None:
    from openpyxl import Workbook
    from openpyxl.cell import WriteOnlyCell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")

    def cell(value: Any) -> Any:
        # Excel keeps 15 digits of a number, and a longer one is an id.
        if value is None or (isinstance(value, int | float) and abs(value) < 1e15):
            return value
        text = _NOT_XML.sub(lambda match: ascii(match[0])[1:-1], _text(value))
        if len(text) > WORKBOOK_CELL:
            message = f"a cell has {len(text):,} characters, and a workbook takes {WORKBOOK_CELL:,}"
            raise refuse("usage", message, "give the same name another ending, such as .csv; no row is answered twice")
        written = WriteOnlyCell(sheet, text)
        written.data_type = "s"
        return written

    try:
        sheet.append([cell(name) for name in columns])
        for row in rows():
            sheet.append([cell(row.get(name)) for name in columns])
    finally:
        workbook.save(path)  # It also removes openpyxl's temporary file.


def _write_parquet(path: Path, columns: list[str], rows: Rows) -> None:
    import pyarrow as pa
    import pyarrow.parquet

    def batches() -> Iterator[dict[str, list[Any]]]:
        remaining = rows()
        while batch := list(islice(remaining, PARQUET_ROWS)):
            yield {name: [row.get(name) for row in batch] for name in columns}

    types, mixed = dict.fromkeys(columns, pa.null()), set[str]()
    for batch in batches():
        for name in batch.keys() - mixed:
            try:
                both = [pa.schema([(name, kind)]) for kind in (types[name], pa.array(batch[name]).type)]
                types[name] = pa.unify_schemas(both, promote_options="permissive").types[0]
            except (pa.ArrowException, OverflowError, UnicodeEncodeError):
                mixed.add(name)
    mixed |= {name for name, kind in types.items() if "struct<>" in str(kind)}  # Parquet has no empty objects.
    schema = pa.schema(types | dict.fromkeys(mixed, pa.string()))
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        for batch in batches():
            for name in mixed:
                batch[name] = [v if v is None else _text(v).encode(errors="backslashreplace") for v in batch[name]]
            writer.write_table(pa.table(batch, schema))


WRITERS: dict[str, Callable[[Path, list[str], Rows], None]] = {
    ".csv": _write_delimited,
    ".tsv": lambda path, columns, rows: _write_delimited(path, columns, rows, "\t"),
    ".jsonl": _write_json_lines,
    ".json": _write_json,
    ".parquet": _write_parquet,
    ".xlsx": _write_workbook,
}
