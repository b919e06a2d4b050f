"""Sets cells in a copy of a workbook, by streaming one sheet's XML. Everything else is copied as it is.

Loading and saving it with openpyxl would drop the computed values of formulas, round floats, and lose parts that
openpyxl does not know.
"""

import io
import shutil
import zipfile
from collections.abc import Callable
from pathlib import Path
from xml import sax
from xml.sax.saxutils import XMLGenerator, escape
from xml.sax.xmlreader import AttributesImpl

from openpyxl.utils.cell import coordinate_to_tuple, get_column_letter

NewCells = Callable[[int], dict[int, str | float]]
"""Takes a row's number, and returns the values to set in it by column. Both count from 1."""


class _Position:
    """Follows the row and the column that the XML is in. Either may leave out its number."""

    def __init__(self) -> None:
        self.row = 0
        self.column = 0

    def enter(self, name: str, attributes: AttributesImpl) -> str:
        """Returns the element's name without its prefix."""
        tag = name.rpartition(":")[2]
        if tag == "row":
            self.row = int(float(attributes.get("r") or self.row + 1))
            self.column = 0
        elif tag == "c":
            reference = attributes.get("r")
            self.column = coordinate_to_tuple(reference)[1] if reference else self.column + 1
        return tag


class _WidthFinder(sax.ContentHandler):
    def __init__(self, from_row: int) -> None:
        super().__init__()
        self._from_row = from_row
        self._position = _Position()
        self.width = 0

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        if self._position.enter(name, attrs) in ("v", "f", "is") and self._position.row >= self._from_row:
            self.width = max(self.width, self._position.column)


def last_filled_column(workbook: Path, part: str, from_row: int) -> int:
    """Returns the last column with a value or a formula in the sheet whose XML is `part`."""
    finder = _WidthFinder(from_row)
    with zipfile.ZipFile(workbook) as archive, archive.open(part) as sheet:
        sax.parse(sheet, finder)
    return finder.width


class _CellSetter(XMLGenerator):
    def __init__(self, out: io.TextIOWrapper, new_cells: NewCells, last_column: int) -> None:
        super().__init__(out, encoding="utf-8", short_empty_elements=True)
        self._new_cells = new_cells
        self._last_column = last_column
        self._position = _Position()
        self._prefix = ""
        self._is_in_data = False
        self._waiting: dict[int, str | float] = {}
        self._is_replacing = False

    def startElement(self, name: str, attrs: AttributesImpl) -> None:
        if self._is_replacing:
            return
        attributes = dict(attrs.items())
        tag = self._position.enter(name, attrs) if self._is_in_data else name.rpartition(":")[2]
        if tag == "sheetData":
            self._is_in_data = True
            self._prefix = name.removesuffix(tag)
        elif tag == "dimension":
            attributes["ref"] = self._widened(attributes["ref"])
        elif tag == "row" and self._is_in_data:
            attributes.pop("spans", None)
            self._waiting = self._new_cells(self._position.row)
        elif tag == "c" and self._is_in_data:
            column = self._position.column
            self._write_waiting(before=column)
            if column in self._waiting:
                self._write_cell(column, style=attributes.get("s"))
                self._is_replacing = True
                return
        super().startElement(name, AttributesImpl(attributes))

    def endElement(self, name: str) -> None:
        if self._is_replacing:
            self._is_replacing = name != f"{self._prefix}c"
            return
        if name == f"{self._prefix}row":
            self._write_waiting(before=self._last_column + 1)
        elif name == f"{self._prefix}sheetData":
            self._is_in_data = False
        super().endElement(name)

    def characters(self, content: str) -> None:
        if not self._is_replacing:
            # This writes without escaping. A bare carriage return would be read back as a line feed.
            self.ignorableWhitespace(escape(content, {"\r": "&#13;"}))

    def _widened(self, reference: str) -> str:
        row, column = coordinate_to_tuple(reference.rpartition(":")[2])
        return f"{reference.partition(':')[0]}:{get_column_letter(max(column, self._last_column))}{row}"

    def _write_waiting(self, before: int) -> None:
        for column in sorted(self._waiting):
            if column < before:
                self._write_cell(column)

    def _write_cell(self, column: int, style: str | None = None) -> None:
        value = self._waiting.pop(column)
        cell = {"r": f"{get_column_letter(column)}{self._position.row}"}
        if style:
            cell["s"] = style
        if isinstance(value, str):
            elements = {"c": cell | {"t": "inlineStr"}, "is": {}, "t": {"xml:space": "preserve"}}
        else:
            elements = {"c": cell, "v": {}}
        for tag, attributes in elements.items():
            super().startElement(self._prefix + tag, AttributesImpl(attributes))
        self.characters(str(value))
        for tag in reversed(elements):
            super().endElement(self._prefix + tag)


def copy_with_cells(source: Path, target: Path, part: str, new_cells: NewCells, last_column: int) -> None:
    """Copies a workbook, and sets cells up to `last_column` in the rows of the sheet whose XML is `part`."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for member in old.infolist():
            is_huge = member.file_size > 2**29
            with old.open(member) as reading, new.open(member.filename, "w", force_zip64=is_huge) as writing:
                if member.filename == part:
                    with io.TextIOWrapper(writing, encoding="utf-8", newline="") as text:
                        sax.parse(reading, _CellSetter(text, new_cells, last_column))
                else:
                    shutil.copyfileobj(reading, writing)
