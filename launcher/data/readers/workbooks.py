"""Reads a sheet of an xlsx workbook as a table, with each cell as the spreadsheet shows it."""

import datetime
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

from ftlaunch.data.readers.tables import (
    SAMPLE_ROWS,
    Cells,
    HeaderScore,
    Table,
    bounded_cells,
    filled_rows,
    row_size,
    table_records,
)
from ftlaunch.data.rows import Record, leading
from ftlaunch.findings import Finding, note, refuse

DIGIT_MASK = re.compile(r'[\\"(]*0+(?:[-\\" ()/]+0+)+')
"""A format such as `00000-0000`, for a postal code or a telephone number."""


@contextmanager
def open_sheets(path: Path) -> Iterator[dict[str, Any]]:
    """Yields the sheets by their titles. A formula has the value that was last computed for it."""
    import openpyxl

    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        yield {each.title: each for each in workbook.worksheets}


def read_workbook(
    path: Path, name: str, sheet: str | None, header_score: HeaderScore, findings: list[Finding], table: Table
) -> Iterator[Record]:
    with open_sheets(path) as sheets:
        if sheet is None:
            heads = {
                title: filled_rows(leading(_sheet_rows(each), SAMPLE_ROWS, row_size)) for title, each in sheets.items()
            }
            sheet = max(heads, key=lambda title: (any(map(header_score, heads[title])), bool(heads[title])))
            if sum(map(bool, heads.values())) > 1:
                message = f'{name} has the sheets {", ".join(sheets)}; only "{sheet}" is read'
                findings.append(note("data_sheet", message, "choose another with data.subset=NAME"))
        if sheet not in sheets:
            raise refuse("data_missing", f'{name} has no sheet "{sheet}"', f"set data.subset to one of {list(sheets)}")
        table.sheet = sheet
        yield from table_records(_sheet_rows(sheets[sheet]), name, header_score, findings, table)


def cells_by_row(sheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Yields each row's number, and its cells up to the last that has a value."""
    sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the rows short.
    # openpyxl fills a row up to its last cell, even one that only has a format, and has no public way to stop that.
    fill = type(sheet)._get_row
    sheet._get_row = lambda cells, *bounds: fill(sheet, _up_to_last_value(cells), *bounds)
    return enumerate(sheet.iter_rows(), 1)


def _sheet_rows(sheet: Any) -> Iterator[Cells]:
    for line, cells in cells_by_row(sheet):
        # An error such as #N/A is a value that is missing.
        shown = ["" if cell.data_type == "e" else shown_text(cell) for cell in cells]
        yield line, bounded_cells(shown, sum(map(len, shown)))


def _up_to_last_value(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    while cells and cells[-1]["value"] is None:
        cells.pop()
    return cells


def shown_text(cell: Any) -> str:
    """A cell as the spreadsheet shows it, for the formats that change its digits."""
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, str):
        return value.replace("_x000D_", "\r").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, datetime.timedelta):
        return _duration(value, has_seconds="s" in cell.number_format)
    if not isinstance(value, int | float):
        return str(value)
    if DIGIT_MASK.fullmatch(cell.number_format or "") and value >= 0 and value == int(value):
        return _in_mask(int(value), re.sub(r'[\\"]', "", cell.number_format))
    if fixed := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        decimals = len(fixed[2] or "")
        width = len(fixed[1]) + (decimals + 1 if decimals else 0)
        # Spreadsheets keep 15 digits, and round halves away from zero.
        exact = Decimal(f"{value:.15g}").scaleb(2 if fixed[3] else 0)
        rounded = exact.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP, Context(prec=400))
        return f"{'-' if rounded < 0 else ''}{rounded.copy_abs():0{width}f}{fixed[3]}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"


def _duration(value: datetime.timedelta, has_seconds: bool) -> str:
    minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
    sign = "-" if value.total_seconds() < 0 else ""
    return f"{sign}{minutes // 60}:{minutes % 60:02}" + (f":{seconds:02}" if has_seconds else "")


def _in_mask(number: int, mask: str) -> str:
    """Writes the digits in the places of the mask's zeros. Those that are left over go before the first."""
    digits = f"{number:0{mask.count('0')}}"
    surplus = len(digits) - mask.count("0") + 1
    return mask.replace("0", "{}").format(digits[:surplus], *digits[surplus:])
