"""Reads a file's rows as they are, to hand them back. Its `Reader` gives them as the model is to see them."""

from collections.abc import Collection, Iterator
from itertools import count, zip_longest
from typing import Any

from ftlaunch.data.readers.json_files import UnreadRow
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.tables import HeaderScore, Table, rows_as_written
from ftlaunch.data.readers.text_files import open_text
from ftlaunch.data.readers.workbooks import cells_by_row, open_sheets, shown_text
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, MAX_VALUES, TOO_DEEP, TOO_LARGE, TOO_MANY_VALUES, BadRow
from ftlaunch.findings import Refusal, refuse
from ftlaunch.prediction.tables.cells import SheetValue

UNREAD = "unread_row"
"""The column for the text of a row that could not be split into cells."""
Cells = dict[str, Any]


def numbered_name(name: str, taken: Collection[str]) -> str:
    return next(other for number in count(1) if (other := f"{name}_{number}") not in taken)


def is_blank_line(cells: list[str], table: Table) -> bool:
    """Whether a line of a CSV file is no row at all. In a table of one column, it is a row with an empty cell."""
    return len(table.header) > 1 and len(cells) <= 1 and not "".join(cells).strip()


class Original:
    """One file or data set, which `reader` has been through once."""

    def __init__(self, reader: Reader, header_score: HeaderScore) -> None:
        self.reader = reader
        self._header_score = header_score
        self.header = _distinct(reader.table.header) if reader.table else []
        """A table's names by position, where a repeated one has got a number."""
        self.width = len(self.header)
        """The cells in a table's widest row, once `rows` has been through them."""

    def rows(self) -> Iterator[tuple[int, Cells]]:
        """Yields the line and the cells of every row below the header, also of the empty and the ragged."""
        table = self.reader.table
        if self.reader.is_arrow:
            return enumerate((row for batch in self.reader.arrow_batches() for row in batch.to_pylist()), 1)
        if table and table.sheet:
            return self._sheet_rows(table)
        return self._delimited_rows(table) if table else self._records()

    def written_rows(self) -> Iterator[tuple[int, list[str] | BadRow, str]]:
        """Yields the line, the cells and the very text of every row of a CSV file, from its first line on."""
        reader = self.reader
        assert reader.table and reader.encoding
        with open_text(reader.file, reader.encoding, newline="") as file:
            yield from rows_as_written(file, reader.table)

    def _delimited_rows(self, table: Table) -> Iterator[tuple[int, Cells]]:
        for line, cells, text in self.written_rows():
            if isinstance(cells, BadRow) and cells.problem in (TOO_LARGE, TOO_MANY_VALUES):
                raise self._too_large(line)
            if line <= table.header_line:
                continue
            if isinstance(cells, BadRow):
                yield line, {UNREAD: text.rstrip("\r\n")}
            elif not is_blank_line(cells, table):
                yield line, self._named(cells, empty="")

    def _sheet_rows(self, table: Table) -> Iterator[tuple[int, Cells]]:
        last_filled = table.header_line
        with open_sheets(self.reader.file) as sheets:
            for line, cells in cells_by_row(sheets[table.sheet]):
                if line > table.header_line and cells:  # Below the last value, rows only have formats.
                    yield from ((empty, self._named([], empty=None)) for empty in range(last_filled + 1, line))
                    yield line, self._named(list(map(_sheet_value, cells)), empty=None)
                    last_filled = line

    def _named(self, values: list[Any], empty: str | None) -> Cells:
        """A value under no name gets its column's number as one. pandas writes its index under the name ''."""
        self.width = max(self.width, len(values))
        cells: Cells = {}
        for number, (name, value) in enumerate(zip_longest(self.header, values, fillvalue=empty), 1):
            if name or number == 1:
                cells[name or ""] = value
            elif value != empty:
                own = f"column_{number}"
                cells[numbered_name(own, self.header) if own in self.header else own] = value
        return cells

    def _records(self) -> Iterator[tuple[int, Cells]]:
        for line, columns in self.reader.records(self._header_score):
            if isinstance(columns, UnreadRow):
                yield line, {UNREAD: columns.written}
            elif not isinstance(columns, BadRow):
                yield line, columns
            elif columns.problem in (TOO_LARGE, TOO_MANY_VALUES, TOO_DEEP):
                raise self._too_large(line)
            else:
                message = (
                    f"{self.reader.name} {self.reader.unit} {line} {columns.problem}, so it cannot be written back"
                )
                raise refuse("data_rows", message, "correct it or remove it")

    def _too_large(self, line: int) -> Refusal:
        message = f"{self.reader.name} {self.reader.unit} {line} is too large, or nested too deeply, to be written back"
        fix = f"remove it; a row may have {MAX_ROW_CHARACTERS:,} characters and {MAX_VALUES:,} values"
        return refuse("data_rows", message, fix)


def _distinct(header: list[str]) -> list[str]:
    taken = set(header)
    names: list[str] = []
    seen = set()
    for name in header:
        if name and name in seen:
            name = numbered_name(name, taken)
            taken.add(name)
        seen.add(name)
        names.append(name)
    return names


def _sheet_value(cell: Any) -> Any:
    if cell.value is None:
        return None
    if isinstance(cell.value, str):
        return cell.value.replace("_x000D_", "\r")
    return SheetValue(cell.value, shown_text(cell), cell.number_format)
