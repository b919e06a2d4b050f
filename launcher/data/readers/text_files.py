"""Opens a text file whatever its encoding, line ends and compression."""

import codecs
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fsspec.compression import compr

from ftlaunch.common.text import BLOCK_BYTES, detect_encoding
from ftlaunch.data.rows import MAX_ROW_CHARACTERS
from ftlaunch.findings import refuse

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
# Browsers unpack downloads and keep their names, so the suffix cannot be trusted.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ": "xz"}


def unpacked(file: io.BufferedReader) -> IO[bytes]:
    """The file itself, unless it is compressed."""
    compression = next((name for magic, name in _COMPRESSIONS.items() if file.peek().startswith(magic)), None)
    stream: IO[bytes] = compr[compression](file, mode="rb") if compression else file
    return stream


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as file:
        yield unpacked(file)


@contextmanager
def open_text(path: Path, encoding: str, newline: str | None = None) -> Iterator[IO[str]]:
    """Opens as `open` does. Undecodable bytes become lone surrogates, which later mark their row as bad."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    with (
        open_bytes(path) as file,
        io.TextIOWrapper(file, encoding=codec, errors="surrogateescape", newline=newline) as text,
    ):
        yield text


def file_encoding(path: Path, name: str) -> str:
    with open_bytes(path) as file:
        encoding = detect_encoding(iter(lambda: file.read(BLOCK_BYTES), b""))
    if encoding == "cp1252" and _has_utf8_letters(path):
        raise refuse(
            "data_encoding",
            f"{name} has letters in UTF-8, and also bytes that are not UTF-8",
            "data.encoding=utf-8 finds the damaged rows; if it is all Windows-1252, set data.encoding=cp1252",
        )
    if encoding:
        return codecs.lookup(encoding).name
    raise refuse(
        "data_encoding",
        f"{name} is not text in UTF-8, UTF-16 or Windows-1252, or it has damaged bytes",
        "name its encoding: data.encoding=cp1251, cp1252, gb18030, shift_jis, ...; utf-8 finds the damaged rows",
    )


def _has_utf8_letters(path: Path) -> bool:
    with open_bytes(path) as file:
        blocks = iter(lambda: file.read(2**20), b"")
        return any(not block.decode(errors="ignore").isascii() for block in blocks)


def bounded_lines(file: IO[str]) -> Iterator[str | None]:
    """The file's lines, with None for one over the size limit, which is never held in memory."""
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        if len(line) <= MAX_ROW_CHARACTERS:
            yield line
            continue
        while line and not line.endswith("\n"):
            line = file.readline(MAX_ROW_CHARACTERS)
        yield None
