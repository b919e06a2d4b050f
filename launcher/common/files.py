"""Files and folders that are whole or absent."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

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
        for path in staging.rglob("*.safetensors"):
            give_usual_mode(path)
        for path in (*staging.rglob("*"), staging):
            flush_to_disk(path)
        if target.exists():
            rename(target, old)
        rename(staging, target)
        flush_to_disk(target.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def give_usual_mode(path: Path) -> None:
    """safetensors writes private files. A folder that we have just made shows what the umask allows."""
    with suppress(OSError):  # Some mounts have no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)


def copy_into(source: Path, target: Path, copy: Callable[[Path, Path], object] = shutil.copyfile) -> None:
    """Unlike `copytree`, it leaves the modes behind: the source may be private, or read-only."""
    for file in filter(Path.is_file, source.rglob("*")):
        (copied := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        copy(file, copied)


def write_problem(folder: Path) -> str | None:
    """Why a small file cannot be written in `folder`. Free space would not show a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(2**16))
    except OSError as problem:
        return problem.strerror
    return None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def checksums(folder: Path, *patterns: str) -> dict[str, str]:
    """Of the files that match, by their paths within `folder`. Hidden ones are the operating system's."""
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    return {f.relative_to(folder).as_posix(): checksum(f) for f in files if f.is_file() and f.name[0] != "."}


def first_difference(folder: Path, expected: dict[str, str]) -> str | None:
    """Says which file is not as `checksums` found it; None if all are."""
    for name, known in expected.items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if checksum(folder / name) != known:
            return f"{name} does not match its checksum"
    return None


def digest_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())
