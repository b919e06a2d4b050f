"""Files and folders that are whole or absent."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import xxhash
from platformdirs import user_cache_path

from ftlaunch.common.system import flush_to_disk, rename


def cache_root() -> Path:
    if own := os.environ.get("FTLAUNCH_CACHE"):
        return Path(own).expanduser().absolute()
    return user_cache_path("ftlaunch", appauthor=False, opinion=False)


@contextmanager
def naming_errors(path: Path) -> Iterator[None]:
    """Makes a full disk's error name `path`. A failed write names no file, or only a hidden one."""
    try:
        yield
    except OSError as problem:
        if problem.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise OSError(problem.errno, os.strerror(problem.errno), str(path)) from None
        raise


def free_name(folder: Path, stem: str, suffix: str = "") -> Path:
    """Returns the first path of `stem`, `stem-2`, `stem-3` and so on that does not exist."""
    numbered = (f"{stem}-{number}" if number > 1 else stem for number in count(1))
    paths = (folder / f"{name}{suffix}" for name in numbered)
    return next(path for path in paths if not path.exists())


def atomic_write(path: Path, content: str | bytes) -> None:
    staging = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with naming_errors(path):
            staging.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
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


def link_or_copy(source: Path, target: Path) -> None:
    try:
        target.hardlink_to(source)
    except OSError:
        shutil.copyfile(source, target)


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


def checksums(folder: Path, *patterns: str, without: Collection[str] = ()) -> dict[str, str]:
    """Of the files that match, by their paths within `folder`. Hidden ones are the operating system's."""
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)))
    named = {file.relative_to(folder).as_posix(): file for file in files if file.is_file() and file.name[0] != "."}
    return {name: checksum(file) for name, file in named.items() if name not in without}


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
