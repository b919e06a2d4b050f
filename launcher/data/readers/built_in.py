"""The functions that `formats.py` names for the formats that ftlaunch reads by itself."""

from collections.abc import Iterator
from itertools import islice
from typing import IO

from ftlaunch.data.readers.arrow_files import records_of_batches, typed_records
from ftlaunch.data.readers.json_files import json_records
from ftlaunch.data.readers.reader import Reader
from ftlaunch.data.readers.tables import HeaderScore, Table, read_delimited
from ftlaunch.data.readers.text_files import bounded_lines, open_text
from ftlaunch.data.readers.workbooks import read_workbook
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Record
from ftlaunch.findings import note, refuse


def workbook_records(reader: Reader, header_score: HeaderScore) -> Iterator[Record]:
    return read_workbook(reader.file, reader.name, reader.sheet, header_score, reader.findings, _table_of(reader))


def arrow_records(reader: Reader, _header_score: HeaderScore) -> Iterator[Record]:
    return records_of_batches(reader.arrow_batches())


def dataset_records(reader: Reader, _header_score: HeaderScore) -> Iterator[Record]:
    rows = reader.dataset
    features = reader.dataset.features.to_dict()
    if "'_type': 'Image'" in str(features):  # As their files, which `datasets` would decode.
        rows = (row for batch in reader.arrow_batches() for row in batch.to_pylist())
    return typed_records(rows, features)


def text_records(reader: Reader, header_score: HeaderScore) -> Iterator[Record]:
    """Reads JSON, a delimited table or plain text. What the file begins with counts for more than its name."""
    kind = reader.format.name
    with open_text(reader.file, reader.text_encoding()) as file:
        start = file.read(4096).lstrip()
        file.seek(0)
        if start.count("\0") > len(start) / 16:
            fix = "save it as JSONL, CSV, Parquet or xlsx; if it is UTF-16, set data.encoding=utf-16-le"
            raise refuse("data_format", f"{reader.name} is a binary file, not text", fix)
        if kind != "text" and start.startswith("```"):
            message = f"{reader.name} is wrapped in a Markdown code fence"
            raise refuse("data_format", message, "remove the ``` lines at its start and end")
        if kind == "json" or start.startswith(('{"', '[{"')) or (kind == "unknown" and start.startswith(("{", "["))):
            yield from json_records(file, reader.name)
        elif kind == "text" and not _starts_a_table(start, header_score):
            yield from _plain_text_records(reader, file)
        else:
            yield from read_delimited(file, reader.name, header_score, reader.findings, _table_of(reader))


def _table_of(reader: Reader) -> Table:
    reader.table = reader.table or Table(may_repeat_names=reader.holds_prompts)
    return reader.table


def _plain_text_records(reader: Reader, file: IO[str]) -> Iterator[Record]:
    has_paragraphs = _has_paragraphs(file)
    if has_paragraphs and reader.holds_prompts:
        message = f"{reader.name} is read with a prompt on each line, and without its empty lines"
        reader.findings.append(note("data_format", message, "for prompts of several lines, use CSV or JSONL"))
    return _read_text(file, by_paragraph=has_paragraphs and not reader.holds_prompts)


def _starts_a_table(start: str, header_score: HeaderScore) -> bool:
    """Whether the first line is a header, as in the .txt files of Excel's "Unicode text"."""
    first = start.partition("\n")[0]
    splits = (first.split(delimiter) for delimiter in "\t,;")
    return any(
        len(cells) > 1 and all(len(cell.split()) < 3 for cell in cells) and header_score(cells) for cells in splits
    )


def _has_paragraphs(file: IO[str]) -> bool:
    """Whether an empty line separates any of the first thousand."""
    return " " in "".join("x" if line is None or line.strip() else " " for line in _head(file)).strip()


def _read_text(file: IO[str], by_paragraph: bool) -> Iterator[Record]:
    lines: list[str] = []
    first = size = 0

    def record() -> Record:
        return Record(first, BadRow(TOO_LARGE) if size > MAX_ROW_CHARACTERS else {"text": "".join(lines).rstrip("\n")})

    for number, line in enumerate(bounded_lines(file), 1):
        if line is None:
            yield Record(number, BadRow(TOO_LARGE))
        elif line.strip():
            first, size = (first, size + len(line)) if lines else (number, len(line))
            lines.append(line if size <= MAX_ROW_CHARACTERS else "")
            if by_paragraph and len(lines) < 1000:
                continue
        if lines:
            yield record()
            lines = []
    if lines:
        yield record()


def _head(file: IO[str]) -> Iterator[str | None]:
    yield from islice(bounded_lines(file), 1000)
    file.seek(0)
