"""Files and folders that are whole or absent."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from ftlaunch.common.system import flush_to_disk, rename


def atomic_write(path: Path, text: str) -> None:
    staging = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        staging.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")
        flush_to_disk(staging)
        rename(staging, path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def atomic_directory(target: Path) -> Iterator[Path]:
    """Yields an empty folder, which replaces `target` once the block has filled it and its files are on disk."""
    staging, old = (target.with_name(f".{state}-{target.name}") for state in ("writing", "removing"))
    for leftover in (staging, old):
        shutil.rmtree(leftover, ignore_errors=True)
    staging.mkdir(parents=True)
    try:
        yield staging
        for path in (*staging.rglob("*"), staging):
            flush_to_disk(path)
        if target.exists():
            rename(target, old)
        rename(staging, target)
        flush_to_disk(target.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
