"""Turns one file, or one `datasets` split, into a stream of records."""

import lzma
import shutil
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import xxhash

from ftlaunch.common.files import checksum
from ftlaunch.data.readers.arrow_files import BATCH_ROWS, file_batches
from ftlaunch.data.readers.formats import DATASET, Format, format_of
from ftlaunch.data.readers.remote import RemoteFile
from ftlaunch.data.readers.tables import HeaderScore, Table
from ftlaunch.data.readers.text_files import file_encoding, open_bytes
from ftlaunch.data.readers.unpacking import check_compressed, check_workbook
from ftlaunch.data.rows import Record
from ftlaunch.data.summary import SEE_THE_DATA
from ftlaunch.findings import Finding, note, refuse

_READ_ERRORS = (OSError, EOFError, ValueError, KeyError, SyntaxError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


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
    remote: RemoteFile | None = None
    """What `path` is a copy of."""

    def read_from_copy(self, folder: Path) -> None:
        """Copies the file into `folder`, so that every later pass sees the same rows, whatever becomes of it."""
        if self.path:
            folder.mkdir(parents=True)
            self.copy = Path(shutil.copyfile(self.file, folder / self.path.name))

    @property
    def file(self) -> Path:
        """The file that is opened."""
        assert self.path
        if self.remote and not self.copy:
            self.copy = self.remote.fetch()
        return self.copy or self.path

    @property
    def is_arrow(self) -> bool:
        return self.format.name in ("dataset", "parquet", "arrow")

    def arrow_batches(self) -> Iterator[Any]:
        """Yields the rows of a reader that `is_arrow` as pyarrow's record batches, with their stored types."""
        if self.path is None:
            for table in self.dataset.with_format("arrow").iter(BATCH_ROWS):
                yield from table.to_batches()
        else:
            yield from file_batches(self.file, self.name, self.format.name)

    def stamp(self) -> object:
        """Returns what stays the same for as long as the rows do. Unlike `content_hash`, it reads no file."""
        if self.remote:
            return [self.remote.url, self.remote.version]
        paths = [self.path] if self.path else [Path(each["filename"]) for each in self.dataset.cache_files]
        if not paths:
            return self.content_hash
        return [(each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in map(Path.stat, paths)]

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
        """Yields each row, with its number."""
        try:
            self.unit = self.format.unit
            yield from resolve_name(self.format.read)(self, header_score)
        except _READ_ERRORS as failure:
            message = f"{self.name} cannot be read: {getattr(failure, 'strerror', None) or failure}"
            fix = "check that the file is whole and readable, or save it again as JSONL, CSV, Parquet or xlsx"
            raise refuse("data_format", message, fix) from None

    @cached_property
    def format(self) -> Format:
        """Looks at the file once, and refuses what no reader may be given."""
        if self.path is None:
            return DATASET
        path = self.file
        check_compressed(path, self.name)
        with open_bytes(path) as file:
            head = file.read(64)
        if head.startswith(b"version https://git-lfs"):
            raise refuse("data_format", f"{self.name} is a Git LFS pointer, not the data", "run `git lfs pull`")
        if head.startswith((b"\xd0\xcf\x11\xe0", b"%PDF")):
            message = f"{self.name} is a PDF, or an old or password-protected Office file"
            raise refuse("data_format", message, "save the rows as xlsx without a password, or as CSV")
        kind = format_of(path, head)
        if kind.name == "workbook":
            check_workbook(path, self.name)
        return kind

    def text_encoding(self) -> str:
        """Returns the encoding that was given or detected, and notes one that is not UTF-8."""
        if self.encoding is None:
            self.encoding = file_encoding(self.file, self.name)
            if self.encoding != "utf-8":
                fix = f"if letters look wrong, set data.encoding; {SEE_THE_DATA}"
                self.findings.append(note("data_encoding", f"{self.name} is read as {self.encoding}, not UTF-8", fix))
        return self.encoding
