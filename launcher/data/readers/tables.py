"""Reads CSV and TSV as people save them, and finds the header of any table. Cells stay text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import IO, Any

from ftlaunch.data.readers.text_files import bounded_lines
from ftlaunch.data.rows import (
    MAX_ROW_CHARACTERS,
    MAX_VALUES,
    TOO_LARGE,
    TOO_MANY_VALUES,
    BadRow,
    Record,
    leading,
    plain_name,
)
from ftlaunch.findings import Finding, Refusal, note, refuse, warning

HeaderScore = Callable[[list[str]], int]
"""How surely a row is the header, from 0 to 3."""
Cells = tuple[int, list[str] | BadRow]
DELIMITERS = ",;\t|"
SAMPLE_ROWS = 50
_NAME = re.compile(r"[^\W\d][\w./-]*( [\w./()#-]+){0,2}(?<!\.)|#|Unnamed: \d+")
_TOTAL = re.compile(r"(grand |sub-?)?(totals?|sum):?", re.IGNORECASE)
_QUOTE_FIX = 'put such cells in quotes, and double the quotes inside them ("")'


@dataclass
class Table:
    """How a table is laid out in its file. Reading it fills this in."""

    may_repeat_names: bool = False
    """Whether columns may share a name. They are then listed in `repeated`, for the caller to keep away from."""
    repeated: list[str] = field(default_factory=list)
    header_line: int = 0
    header: list[str] = field(default_factory=list)
    delimiter: str = ""
    is_spaced: bool = False
    """A space follows each delimiter."""
    is_quoted: bool = True
    sheet: str = ""


def read_delimited(
    file: IO[str], name: str, header_score: HeaderScore, findings: list[Finding], table: Table
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = leading((line or "\n" for line in bounded_lines(file)), 4 * SAMPLE_ROWS, len)
    file.seek(0)
    if declared := re.fullmatch(r'"?sep=(.)"?\n', sample[0] if sample else ""):
        delimiter = declared[1]
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _score(sample, candidate, header_score))
    head = filled_rows(_split(sample, delimiter))
    header = head[_header_index(head, header_score)] if head else []
    table.delimiter = delimiter
    table.is_spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    # Tab-separated files are often written with no quoting at all, and then a cell may begin with a quote.
    table.is_quoted = delimiter != "\t" or not _is_unquoted(file, len(header))
    file.seek(0)
    rows = _split(bounded_lines(file), delimiter, spaced=table.is_spaced, quoted=table.is_quoted)
    rows = _watched(rows, delimiter, name, findings)
    return table_records(islice(rows, 1 if declared else 0, None), name, header_score, findings, table)


def rows_as_written(file: IO[str], table: Table) -> Iterator[tuple[int, list[str] | BadRow, str]]:
    """Yields the line, the cells and the very text of every row of a file that has been read as `table`."""
    taken: list[str] = []

    def lines() -> Iterator[str | None]:
        for text in bounded_lines(file):
            taken.append(text or "")
            yield text

    for line, cells in _split(lines(), table.delimiter, spaced=table.is_spaced, quoted=table.is_quoted):
        yield line, cells, "".join(taken)
        taken.clear()


def _split(
    lines: Iterable[str | None], delimiter: str, *, spaced: bool = False, quoted: bool = True
) -> Iterator[Cells]:
    lines = iter(lines)
    size = 0

    def next_line() -> str | None:
        """Ends a row that has passed the limit. csv's own limit is for one cell."""
        nonlocal size
        if size > MAX_ROW_CHARACTERS:
            raise csv.Error("field limit")
        line = next(lines, "")
        size += MAX_ROW_CHARACTERS + 1 if line is None else len(line)
        return "\n" if line is None else line.removesuffix("\x1a") if line else None

    quoting: Any = csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
    reader = csv.reader(
        iter(next_line, None), delimiter=delimiter, skipinitialspace=spaced, quoting=quoting, strict=True
    )
    while True:
        line = reader.line_num + 1
        size = 0
        cells: list[str] | BadRow
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as failure:
            detail = f"it runs on to line {reader.line_num}" if reader.line_num > line else ""
            problem = TOO_LARGE if "field limit" in str(failure) else "has a quote that is unclosed or misplaced"
            cells = BadRow(problem, _QUOTE_FIX, detail)
        yield line, bounded_cells(cells, size)


def bounded_cells(cells: list[str] | BadRow, size: int) -> list[str] | BadRow:
    if isinstance(cells, BadRow):
        return cells
    if size > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return BadRow(TOO_MANY_VALUES) if len(cells) > MAX_VALUES else cells


def row_size(row: Cells) -> int:
    return 0 if isinstance(row[1], BadRow) else len(row[1]) + sum(map(len, row[1]))


def _is_unquoted(file: IO[str], width: int) -> bool:
    """Whether quoting rules fail on, or join, the lines of a tab-separated file in which every line is a whole row."""
    rows = (cells for _, cells in _split(bounded_lines(file), "\t"))
    if all(isinstance(cells, list) and not any("\n" in cell for cell in cells) for cells in rows):
        return False
    file.seek(0)
    return all(line.count("\t") == width - 1 for line in bounded_lines(file) if line and line.strip())


def _watched(rows: Iterable[Cells], delimiter: str, name: str, findings: list[Finding]) -> Iterator[Cells]:
    """Passes rows on, and warns of the first in which a stray quote seems to have swallowed the lines after it."""
    rows = iter(rows)
    for line, cells in rows:
        yield line, cells
        if isinstance(cells, list) and len(cells) > 1 and "\n" in (text := delimiter.join(cells)):
            # In prose, a space follows each comma.
            parts = [re.split(rf"{re.escape(delimiter)}(?! )", each) for each in text.split("\n")]
            if all(len(each) == len(cells) and each[-1] for each in parts):
                message = f"{name} line {line} has a quoted cell that holds what looks like {len(parts)} whole rows"
                findings.append(warning("data_format", message, f"if a quote there is text, {_QUOTE_FIX}"))
                break
    yield from rows


def filled_rows(rows: Iterable[Cells]) -> list[list[str]]:
    return [cells for _, cells in rows if isinstance(cells, list) and _width(cells)]


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _score(sample: list[str], delimiter: str, header_score: HeaderScore) -> tuple[bool, int]:
    rows = filled_rows(_split(sample, delimiter))[:SAMPLE_ROWS]
    if not rows:
        return False, 0
    header = rows[_header_index(rows, header_score)]
    agreeing = sum(len(cells) == len(header) for cells in rows) if len(header) > 1 else 0
    return header_score(header) > 0, agreeing


def _header_index(rows: list[list[str]], header_score: HeaderScore) -> int:
    """The first row with known names in it, or else the first as wide as most rows: titles above it are narrower."""
    usual = Counter(map(_width, rows)).most_common(1)[0][0]
    wide = next(index for index, cells in enumerate(rows) if _width(cells) >= usual)

    def is_header(index: int) -> bool:
        cells = rows[index]
        if (score := header_score(cells)) in (0, 3) or index <= wide:
            return score > 0
        # Below a row as wide as the table, "Problem" or "Question" may just be a cell.
        others = (other for other in rows[wide + 1 :] if other != cells)
        recurs = any(
            own == cell and header_score([own]) for other in others for own, cell in zip(cells, other, strict=False)
        )
        is_titled = _width(rows[wide]) < _width(cells) or any(re.search(r"\b\d|:\s*$", cell) for cell in rows[wide])
        is_all_known = score > 1 and all(header_score([cell]) for cell in cells if cell.strip())
        return _are_names(cells) and not recurs and (is_titled or is_all_known)

    known = list(filter(is_header, range(min(len(rows), wide + 10))))
    return next((index for index in known if _width(rows[index]) > 1), known[0] if known else wide)


def _are_names(cells: list[str]) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in cells if cell.strip())


def table_records(
    rows: Iterable[Cells], name: str, header_score: HeaderScore, findings: list[Finding], table: Table
) -> Iterator[Record]:
    rows = ((line, cells) for line, cells in rows if isinstance(cells, BadRow) or _width(cells))
    head = leading(rows, SAMPLE_ROWS, row_size)
    readable = [(line, cells) for line, cells in head if isinstance(cells, list)]
    if not readable:
        yield from (Record(line, cells) for line, cells in head if isinstance(cells, BadRow))
        return
    header_line, header = readable[_header_index([cells for _, cells in readable], header_score)]
    if header_line != head[0][0]:
        findings.append(note("data_header", f"{name}: the header is on line {header_line}; what is above is not read"))
    names = [cell.strip().lstrip("\ufeff") for cell in header]
    while not names[-1]:
        names.pop()
    table.header_line = header_line
    table.header = header
    table.repeated = [key for key, count in Counter(map(plain_name, names)).items() if key and count > 1]
    if table.repeated and not table.may_repeat_names:
        raise repeated_column(name, table, table.repeated[0])

    last: Cells = (0, [])
    for line, cells in chain(head, rows):
        if line <= header_line or _repeats(header, cells):
            continue
        last = (line, cells)
        if isinstance(cells, BadRow):
            yield Record(line, cells)
        elif _width(cells[len(names) :]) and not table.sheet:  # Beside a sheet's table, that is a remark.
            yield Record(line, BadRow(f"has more cells than the header's {len(names)}", _QUOTE_FIX))
        else:
            padded = chain(cells, [""] * len(names))
            yield Record(line, {column: cell for column, cell in zip(names, padded, strict=False) if column})
    if _is_totals(last[1]):
        message = f"{name} line {last[0]} looks like a row of totals, and is read like any other row"
        findings.append(warning("data_format", message, "if it is one, remove it"))


def _is_totals(cells: list[str] | BadRow) -> bool:
    """Says whether a row has a word such as "Total", and otherwise only figures."""
    if isinstance(cells, BadRow):
        return False
    words = [cell.strip() for cell in cells if any(map(str.isalpha, cell))]
    return len(words) == 1 and _width(cells) > 1 and _TOTAL.fullmatch(words[0]) is not None


def _repeats(header: list[str], cells: list[str] | BadRow) -> bool:
    """Says whether a row is the header again, as in files that were joined, each with its byte-order mark."""
    if isinstance(cells, BadRow) or cells[1:] != header[1:]:
        return False
    return cells[0].lstrip("\ufeff").strip('"') == header[0].lstrip("\ufeff")


def repeated_column(name: str, table: Table, column: str) -> Refusal:
    message = f'{name} line {table.header_line} names the column "{column[:60]}" more than once'
    return refuse("data_format", message, "give each column its own name in the first row")
