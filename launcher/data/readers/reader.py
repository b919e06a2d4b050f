"""Turns one file, or one `datasets` split, into a stream of records."""

import json
import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import xxhash

from ftlaunch.common.files import checksum
from ftlaunch.data.readers.json_files import json_records
from ftlaunch.data.readers.tables import HeaderScore, Table, read_delimited
from ftlaunch.data.readers.text_files import COMPRESSED_SUFFIXES, bounded_lines, file_encoding, open_bytes, open_text
from ftlaunch.data.readers.unpacking import check_compressed, check_parquet, check_workbook
from ftlaunch.data.readers.workbooks import read_workbook
from ftlaunch.data.rows import MAX_ROW_CHARACTERS, TOO_LARGE, BadRow, Record
from ftlaunch.data.summary import SEE_THE_DATA
from ftlaunch.findings import Finding, note, refuse

FORMATS = {
    **dict.fromkeys([".jsonl", ".json", ".ndjson"], "json"),
    **dict.fromkeys([".csv", ".tsv", ".tab"], "delimited"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".arrow", ".feather"], "arrow"),
    **dict.fromkeys([".xlsx", ".xlsm"], "workbook"),
    **dict.fromkeys([".txt", ".text", ".md"], "text"),
}
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow", b"PK\x03\x04": "workbook"}
_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, SyntaxError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)
_BATCH_ROWS = 32
"""Each may be as large as a row can be, however little of the file it takes."""


def format_by_name(path: Path) -> str | None:
    if path.suffix.lower() in COMPRESSED_SUFFIXES:
        path = path.with_suffix("")
    return FORMATS.get(path.suffix.lower())


@dataclass
class Reader:
    """One file (`path`) or one `datasets.Dataset`. It can be read more than once."""

    name: str
    path: Path | None = None
    dataset: Any = None
    encoding: str | None = None
    sheet: str | None = None
    unit: str = "line"
    """What a record's number counts."""
    findings: list[Finding] = field(default_factory=list)
    holds_prompts: bool = False
    """The rows are to be answered: plain text has one on each line, and a table's columns may share a name."""
    table: Table | None = None
    """Known once a CSV file or a workbook has been read."""
    copy: Path | None = None

    def read_from_copy(self, folder: Path) -> None:
        """Copies the file into `folder`, so that every later pass sees the same rows, whatever becomes of it."""
        if self.path:
            folder.mkdir(parents=True)
            self.copy = Path(shutil.copyfile(self.path, folder / self.path.name))

    @property
    def file(self) -> Path:
        """The file that is opened."""
        assert self.path
        return self.copy or self.path

    @property
    def is_arrow(self) -> bool:
        return self.path is None or self._format in ("parquet", "arrow")

    def arrow_batches(self) -> Iterator[Any]:
        """Yields the rows of a reader that `is_arrow` as pyarrow's record batches, with their stored types."""
        if self.path is None:
            for table in self.dataset.with_format("arrow").iter(_BATCH_ROWS):
                yield from table.to_batches()
        else:
            yield from _arrow_batches(self.file, self.name, self._format)

    @cached_property
    def content_hash(self) -> str:
        paths = [self.file] if self.path else [Path(each["filename"]) for each in self.dataset.cache_files]
        if not paths:  # A data set that is held in memory.
            return xxhash.xxh3_128_hexdigest("".join(map(ascii, self.dataset)).encode())
        try:
            return "".join(map(checksum, paths))
        except OSError as failure:
            raise refuse("access", f"{self.name} cannot be read: {failure.strerror}", "check its permissions") from None

    def records(self, header_score: HeaderScore) -> Iterator[Record]:
        try:
            yield from self._records(header_score)
        except _READ_ERRORS as failure:
            message = f"{self.name} cannot be read: {getattr(failure, 'strerror', None) or failure}"
            fix = "check that the file is whole and readable, or save it again as JSONL, CSV, Parquet or xlsx"
            raise refuse("data_format", message, fix) from None

    def _records(self, header_score: HeaderScore) -> Iterator[Record]:
        if self.path is None:
            self.unit = "row"
            rows, features = self.dataset, self.dataset.features.to_dict()
            if "'_type': 'Image'" in str(features):  # As their files, which `datasets` would decode.
                rows = (row for batch in rows.with_format("arrow").iter(_BATCH_ROWS) for row in batch.to_pylist())
            yield from _typed_records(rows, features)
            return
        kind = self._format
        table = self.table or Table(may_repeat_names=self.holds_prompts)
        if kind == "workbook":
            self.unit = "row"
            self.table = table
            yield from read_workbook(self.file, self.name, self.sheet, header_score, self.findings, table)
            return
        if self.is_arrow:
            self.unit = "row"
            yield from _arrow_records(self.arrow_batches())
            return
        with open_text(self.file, self._encoding(self.file)) as file:
            start = file.read(4096).lstrip()
            file.seek(0)
            if start.count("\0") > len(start) / 16:
                fix = "save it as JSONL, CSV, Parquet or xlsx; if it is UTF-16, set data.encoding=utf-16-le"
                raise refuse("data_format", f"{self.name} is a binary file, not text", fix)
            if kind != "text" and start.startswith("```"):
                message = f"{self.name} is wrapped in a Markdown code fence"
                raise refuse("data_format", message, "remove the ``` lines at its start and end")
            if kind == "json" or start.startswith(('{"', '[{"')) or (kind is None and start.startswith(("{", "["))):
                yield from json_records(file, self.name)
            elif kind == "text" and not _starts_a_table(start, header_score):
                yield from self._text_records(file)
            else:
                self.table = table
                yield from read_delimited(file, self.name, header_score, self.findings, table)

    def _text_records(self, file: IO[str]) -> Iterator[Record]:
        has_paragraphs = _has_paragraphs(file)
        if has_paragraphs and self.holds_prompts:
            message = f"{self.name} is read with a prompt on each line, and without its empty lines"
            self.findings.append(note("data_format", message, "for prompts of several lines, use CSV or JSONL"))
        return _read_text(file, by_paragraph=has_paragraphs and not self.holds_prompts)

    @cached_property
    def _format(self) -> str | None:
        """Looks at the file once, and refuses what no reader may be given."""
        path = self.file
        check_compressed(path, self.name)
        with open_bytes(path) as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise refuse("data_format", f"{self.name} is a Git LFS pointer, not the data", "run `git lfs pull`")
        if head.startswith((b"\xd0\xcf\x11\xe0", b"%PDF")):
            message = f"{self.name} is a PDF, or an old or password-protected Office file"
            raise refuse("data_format", message, "save the rows as xlsx without a password, or as CSV")
        kind = next((kind for magic, kind in _MAGIC.items() if head.startswith(magic)), format_by_name(path))
        if kind == "workbook":
            check_workbook(path, self.name)
        return kind

    def _encoding(self, path: Path) -> str:
        if self.encoding is None:
            self.encoding = file_encoding(path, self.name)
            if self.encoding != "utf-8":
                fix = f"if letters look wrong, set data.encoding; {SEE_THE_DATA}"
                self.findings.append(note("data_encoding", f"{self.name} is read as {self.encoding}, not UTF-8", fix))
        return self.encoding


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


def _arrow_batches(path: Path, name: str, kind: str | None) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with open_bytes(path) as file:
        if kind == "parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            check_parquet(table.metadata, name)
            batches = table.iter_batches(_BATCH_ROWS)
        else:
            random_access = file.read(6) == b"ARROW1"
            file.seek(0)
            table = pyarrow.ipc.open_file(file) if random_access else pyarrow.ipc.open_stream(file)
            batches = map(table.get_batch, range(table.num_record_batches)) if random_access else table
        yield from (batch.slice(at, _BATCH_ROWS) for batch in batches for at in range(0, len(batch), _BATCH_ROWS))


def _arrow_records(batches: Iterator[Any]) -> Iterator[Record]:
    first = next(batches, None)
    if first is None:
        return
    described = json.loads((first.schema.metadata or {}).get(b"huggingface", b"{}"))
    rows = (row for batch in chain([first], batches) for row in batch.to_pylist())
    yield from _typed_records(rows, described.get("info", {}).get("features", {}))


def _typed_records(rows: Iterable[dict[str, Any]], features: dict[str, Any]) -> Iterator[Record]:
    """Numbers the rows, and gives class labels their names, which are what a model should learn."""
    classes = {name: each["names"] for name, each in features.items() if isinstance(each, dict) and "names" in each}
    for number, row in enumerate(rows, 1):
        for column, names in classes.items():
            if isinstance(row.get(column), int):
                row[column] = names[row[column]] if 0 <= row[column] < len(names) else None
        yield Record(number, {column: _without_nulls(value) for column, value in row.items()})


def _without_nulls(value: Any) -> Any:
    """Drops nested nulls: Arrow gives each object the keys of all others, so a call gains other tools' arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value
