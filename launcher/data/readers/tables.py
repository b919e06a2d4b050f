"""Reads CSV, TSV and xlsx as people save them. Cells stay text."""

import csv
import datetime
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from decimal import ROUND_HALF_UP, Context, Decimal
from itertools import chain, islice
from pathlib import Path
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
from ftlaunch.findings import Finding, note, refuse, warning

HeaderScore = Callable[[list[str]], int]
"""How surely a row is the header, from 0 to 3."""
Cells = tuple[int, list[str] | BadRow]
DELIMITERS = ",;\t|"
_SAMPLE_ROWS = 50
_NAME = re.compile(r"[^\W\d][\w./-]*( [\w./()#-]+){0,2}(?<!\.)|#|Unnamed: \d+")
_QUOTE_FIX = 'put such cells in quotes, and double the quotes inside them ("")'


def read_delimited(file: IO[str], name: str, header_score: HeaderScore, findings: list[Finding]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    sample = leading((line or "\n" for line in bounded_lines(file)), 4 * _SAMPLE_ROWS, len)
    file.seek(0)
    if declared := re.fullmatch(r'"?sep=(.)"?\n', sample[0] if sample else ""):
        delimiter = declared[1]
    else:
        delimiter = max(DELIMITERS, key=lambda candidate: _score(sample, candidate, header_score))
    head = _filled(_split(sample, delimiter))
    header = head[_header_index(head, header_score)] if head else []
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:] if cell)
    # Tab-separated files are often written with no quoting at all, and then a cell may begin with a quote.
    quoted = delimiter != "\t" or not _is_unquoted(file, len(header))
    file.seek(0)
    rows = _split(bounded_lines(file), delimiter, spaced=spaced, quoted=quoted)
    rows = _watched(rows, delimiter, name, findings)
    return _records(islice(rows, 1 if declared else 0, None), name, header_score, findings)


def _split(
    lines: Iterable[str | None], delimiter: str, *, spaced: bool = False, quoted: bool = True
) -> Iterator[Cells]:
    lines, size = iter(lines), 0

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
        line, size = reader.line_num + 1, 0
        cells: list[str] | BadRow
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as failure:
            detail = f"it runs on to line {reader.line_num}" if reader.line_num > line else ""
            problem = TOO_LARGE if "field limit" in str(failure) else "has a quote that is unclosed or misplaced"
            cells = BadRow(problem, _QUOTE_FIX, detail)
        yield line, _bounded(cells, size)


def _bounded(cells: list[str] | BadRow, size: int) -> list[str] | BadRow:
    if isinstance(cells, BadRow):
        return cells
    if size > MAX_ROW_CHARACTERS:
        return BadRow(TOO_LARGE)
    return BadRow(TOO_MANY_VALUES) if len(cells) > MAX_VALUES else cells


def _size(row: Cells) -> int:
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


def _filled(rows: Iterable[Cells]) -> list[list[str]]:
    return [cells for _, cells in rows if isinstance(cells, list) and _width(cells)]


def _width(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _score(sample: list[str], delimiter: str, header_score: HeaderScore) -> tuple[bool, int]:
    rows = _filled(_split(sample, delimiter))[:_SAMPLE_ROWS]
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


def _records(rows: Iterable[Cells], name: str, header_score: HeaderScore, findings: list[Finding]) -> Iterator[Record]:
    rows = ((line, cells) for line, cells in rows if isinstance(cells, BadRow) or _width(cells))
    head = leading(rows, _SAMPLE_ROWS, _size)
    readable = [(line, cells) for line, cells in head if isinstance(cells, list)]
    if not readable:
        yield from (Record(line, cells) for line, cells in head if isinstance(cells, BadRow))
        return
    header_line, header = readable[_header_index([cells for _, cells in readable], header_score)]
    if header_line != head[0][0]:
        findings.append(note("data_header", f"{name}: the header is on line {header_line}; what is above is left out"))
    names = [cell.strip().lstrip("\ufeff") for cell in header]
    while not names[-1]:
        names.pop()
    repeated = [key for key, count in Counter(map(plain_name, names)).items() if key and count > 1]
    if repeated:
        message = f'{name} line {header_line} names the column "{repeated[0][:60]}" more than once'
        raise refuse("data_format", message, "give each column its own name in the first row")

    for line, cells in chain(head, rows):
        if line <= header_line or cells == header:  # Joined files repeat their header.
            continue
        if isinstance(cells, BadRow):
            yield Record(line, cells)
        elif _width(cells[len(names) :]):
            yield Record(line, BadRow(f"has more cells than the header's {len(names)}", _QUOTE_FIX))
        else:
            padded = chain(cells, [""] * len(names))
            yield Record(line, {column: cell for column, cell in zip(names, padded, strict=False) if column})


def read_workbook(
    path: Path, name: str, sheet: str | None, header_score: HeaderScore, findings: list[Finding]
) -> Iterator[Record]:
    import openpyxl

    with path.open("rb") as file:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
        sheets = {each.title: each for each in workbook.worksheets}
        if sheet is None:
            heads = {title: _filled(leading(_sheet_rows(each), _SAMPLE_ROWS, _size)) for title, each in sheets.items()}
            sheet = max(heads, key=lambda title: (any(map(header_score, heads[title])), bool(heads[title])))
            if sum(map(bool, heads.values())) > 1:
                message = f'{name} has the sheets {", ".join(sheets)}; only "{sheet}" is read'
                findings.append(note("data_sheet", message, "choose another with data.subset=NAME"))
        if sheet not in sheets:
            raise refuse("data_missing", f'{name} has no sheet "{sheet}"', f"set data.subset to one of {list(sheets)}")
        yield from _records(_sheet_rows(sheets[sheet]), name, header_score, findings)


def _sheet_rows(sheet: Any) -> Iterator[Cells]:
    sheet.reset_dimensions()  # Some writers state a wrong size, which would cut the rows short.
    # openpyxl fills a row up to its last cell, even one that only has a format, and has no public way to stop that.
    fill = type(sheet)._get_row
    sheet._get_row = lambda cells, *bounds: fill(sheet, _up_to_last_value(cells), *bounds)
    for line, cells in enumerate(sheet.iter_rows(), 1):
        shown = [_shown(cell) for cell in cells]
        yield line, _bounded(shown, sum(map(len, shown)))


def _up_to_last_value(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    while cells and cells[-1]["value"] is None:
        cells.pop()
    return cells


def _shown(cell: Any) -> str:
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
    if not isinstance(value, int | float):
        return str(value)
    if fixed := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or ""):
        decimals = len(fixed[2] or "")
        width = len(fixed[1]) + (decimals + 1 if decimals else 0)
        # Spreadsheets keep 15 digits, and round halves away from zero.
        exact = Decimal(f"{value:.15g}").scaleb(2 if fixed[3] else 0)
        rounded = exact.quantize(Decimal(1).scaleb(-decimals), ROUND_HALF_UP, Context(prec=400))
        return f"{'-' if rounded < 0 else ''}{rounded.copy_abs():0{width}f}{fixed[3]}"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
