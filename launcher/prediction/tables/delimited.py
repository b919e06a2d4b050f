"""Writes CSV and TSV. Rows that came from such a file keep their very text, and the answers are appended to it."""

import codecs
import csv
import io
from collections.abc import Iterable, Iterator
from pathlib import Path

from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.text_files import open_bytes
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import Finding, warning
from ftlaunch.prediction.tables.answered import AnsweredTable, AnswerQueue
from ftlaunch.prediction.tables.cells import inert, to_text
from ftlaunch.prediction.tables.originals import is_blank_line

BYTE_ORDER_MARK = "\ufeff"
MARKED_ENCODINGS = ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")


def write_delimited(path: Path, table: AnsweredTable, ending: str) -> list[Finding]:
    source = table.originals[0].reader
    delimiter = _delimiter(source, ending)
    is_as_source = bool(source.table and source.table.delimiter == delimiter)
    encoding, mark = _encoding(source)
    if not is_as_source or len({each.reader.encoding for each in table.originals}) > 1:
        encoding = "utf-8"
    rows = _appended_rows if is_as_source and _can_append(table) else _new_rows
    try:
        _write(path, rows(table, delimiter), encoding, mark)
    except UnicodeEncodeError:
        _write(path, rows(table, delimiter), "utf-8", BYTE_ORDER_MARK, errors="backslashreplace")
        if encoding != "utf-8":
            return [warning("data_encoding", f"{encoding} lacks a letter of the answers, so the output is in UTF-8")]
    return []


def _write(path: Path, rows: Iterable[str], encoding: str, mark: str, errors: str = "surrogateescape") -> None:
    with path.open("w", encoding=encoding, errors=errors, newline="") as file:
        file.write(mark)
        file.writelines(rows)


def _delimiter(source: Reader, ending: str) -> str:
    """The source's own, unless the output's ending asks for another."""
    if ending == ".tsv":
        return "\t"
    own = source.table.delimiter if source.table else ""
    is_named_csv = source.path is not None and ".csv" in map(str.lower, source.path.suffixes)
    return own if own and (own != "\t" or is_named_csv) else ","


def _encoding(source: Reader) -> tuple[str, str]:
    """Returns a CSV file's encoding, with its byte order, and its byte-order mark if it has one."""
    if not (source.table and source.encoding):
        return "utf-8", ""
    encoding = codecs.lookup(source.encoding).name.removesuffix("-sig")
    with open_bytes(source.file) as file:
        start = file.read(4)
    for marked in MARKED_ENCODINGS:
        if marked.startswith(encoding) and start.startswith(BYTE_ORDER_MARK.encode(marked)):
            is_in_text = marked == encoding != "utf-8"  # Under a name like utf-16-le, it was read as a letter.
            return marked, "" if is_in_text else BYTE_ORDER_MARK
    return encoding, ""


def _can_append(table: AnsweredTable) -> bool:
    original, *others = table.originals
    assert original.reader.table
    if others:
        return False
    if original.reader.table.is_quoted:
        return True
    # A file without quoting has no way to hold these.
    return not any(
        letter in inert(value) for each in table.answers() for value in each.values.values() for letter in "\t\r\n"
    )


def _joined(cells: Iterable[str], delimiter: str, is_quoted: bool = True) -> str:
    if not is_quoted:
        return delimiter.join(cells)
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerow(cells)
    return text.getvalue().removesuffix("\r\n")


def _new_rows(table: AnsweredTable, delimiter: str) -> Iterator[str]:
    yield _joined(table.columns, delimiter) + "\r\n"
    for own, answer in table.rows():
        cells = (inert(answer[name]) if name in answer else to_text(own.get(name)) for name in table.columns)
        yield _joined(cells, delimiter) + "\r\n"


def _appended_rows(table: AnsweredTable, delimiter: str) -> Iterator[str]:
    """The answers go behind the widest row, so that no cell of a ragged one comes to stand under their names."""
    (original,) = table.originals
    layout = original.reader.table
    assert layout
    new_names = table.new_names(original)
    answers = AnswerQueue(table.answers())
    for line, cells, text in original.written_rows():
        answer = answers.take(line)
        if line < layout.header_line or isinstance(cells, BadRow) or is_blank_line(cells, layout):
            yield text
            continue
        own = text.rstrip("\r\n\x1a")
        line_end = text.removeprefix(own)
        added = [inert(answer.get(name)) for name in table.added]
        if line == layout.header_line or cells == layout.header:  # Joined files repeat their header.
            added = list(table.added)
            if new_names:
                own = _joined((new_names.get(at, cell) for at, cell in enumerate(cells)), delimiter, layout.is_quoted)
        padding = [""] * (original.width - max(1, len(cells)))
        yield own + _joined(["", *padding, *added], delimiter, layout.is_quoted) + line_end
    answers.check_all_taken()
