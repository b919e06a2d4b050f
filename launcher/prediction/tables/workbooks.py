"""Writes xlsx. A workbook that was given comes back whole, with the answers beside the rows of its sheet."""

import datetime
import re
import zipfile
from decimal import Decimal
from pathlib import Path
from typing import Any

from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from ftlaunch.data.readers.workbooks import open_sheets
from ftlaunch.findings import refuse
from ftlaunch.prediction.tables.answered import AnsweredTable, AnswerQueue
from ftlaunch.prediction.tables.cells import SheetValue, plain, to_text
from ftlaunch.prediction.tables.sheet_editing import copy_with_cells, last_filled_column

LONGEST_CELL = 2**15 - 1
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def write_workbook(path: Path, table: AnsweredTable) -> None:
    if _can_edit_source(table):
        _add_columns(path, table)
    else:
        _write_new(path, table)


def _can_edit_source(table: AnsweredTable) -> bool:
    original, *others = table.originals
    if others or not (original.reader.table and original.reader.table.sheet):
        return False
    with zipfile.ZipFile(original.reader.file) as archive:
        has_macros = b"macroEnabled" in archive.read("[Content_Types].xml")  # Excel would not open that as .xlsx.
        repeats_header = any(name.startswith("xl/tables/") for name in archive.namelist())
    return not has_macros and not (repeats_header and table.new_names(original))


def _add_columns(path: Path, table: AnsweredTable) -> None:
    (original,) = table.originals
    source = original.reader.file
    layout = original.reader.table
    assert layout
    with open_sheets(source) as sheets:
        part = sheets[layout.sheet]._worksheet_path
    first = last_filled_column(source, part, from_row=layout.header_line) + 1
    columns = dict(enumerate(table.added, first))
    header = {position + 1: name for position, name in table.new_names(original).items()} | columns
    answers = AnswerQueue(table.answers())

    def new_cells(row: int) -> dict[int, str | float]:
        if row == layout.header_line:
            return {column: _cell_text(name) for column, name in header.items()}
        answer = answers.take(row)
        values = {column: answer[name] for column, name in columns.items() if answer.get(name) is not None}
        return {column: value if _is_number(value) else _cell_text(value) for column, value in values.items()}

    copy_with_cells(source, path, part, new_cells, last_column=max(columns))
    answers.check_all_taken()


def _write_new(path: Path, table: AnsweredTable) -> None:
    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("predictions")
    try:
        sheet.append([_new_cell(sheet, name) for name in table.columns])
        for own, answer in table.rows():
            cells = own | answer
            sheet.append([_new_cell(sheet, cells.get(name)) for name in table.columns])
    finally:
        workbook.save(path)  # It also removes openpyxl's temporary file.


def _new_cell(sheet: Any, given: Any) -> Any:
    value = plain(given)
    if value is None:
        return None
    if _is_number(value):
        cell = WriteOnlyCell(sheet, to_text(value))  # openpyxl would round a float to 16 digits.
        cell.data_type = "n"
    elif isinstance(value, bool) or _is_time(value):
        cell = WriteOnlyCell(sheet, value)
    else:
        cell = WriteOnlyCell(sheet, _cell_text(given))
        cell.data_type = "s"  # So that no text is taken for a formula.
    if isinstance(given, SheetValue):
        cell.number_format = given.number_format
    return cell


def _is_number(value: Any) -> bool:
    """Whether a spreadsheet holds it as it is. That keeps 15 digits, so a longer id must be text."""
    if isinstance(value, float):
        return abs(value) < 1e308 and Decimal(to_text(value)) == Decimal(float.__repr__(value))
    return type(value) in (int, Decimal) and len(Decimal(value).as_tuple().digits) <= 15


def _is_time(value: Any) -> bool:
    """Whether it is a time that a spreadsheet holds: from 1900 on, without a zone, and to the millisecond."""
    if not isinstance(value, datetime.date | datetime.time | datetime.timedelta) or getattr(value, "tzinfo", None):
        return False
    is_finer = getattr(value, "microsecond", 0) % 1000 or getattr(value, "nanosecond", 0)
    return getattr(value, "year", 1900) >= 1900 and not is_finer


def _cell_text(value: Any) -> str:
    text = NOT_XML.sub(lambda match: f"_x{ord(match[0]):04X}_", to_text(value))  # The format's own escape.
    if len(text) > LONGEST_CELL:
        message = f"a cell has {len(text):,} characters, and a workbook takes {LONGEST_CELL:,}"
        raise refuse("usage", message, "give the same name another ending, such as .csv; no row is answered twice")
    return text
