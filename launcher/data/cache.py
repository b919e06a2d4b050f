"""Keeps prepared data between launches. An entry is whole, or it is made again."""

import errno
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ftlaunch.common.files import atomic_directory, cache_root, digest_of, first_difference
from ftlaunch.common.system import rename
from ftlaunch.data import progress
from ftlaunch.data.store import read_manifest
from ftlaunch.data.tokenizer import LABEL_START
from ftlaunch.findings import Refusal, refuse

UNUSED_SECONDS = 30 * 24 * 3600
WAIT_NOTICE_SECONDS = 30.0


def tokenizer_hash(tokenizer: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    model = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    return digest_of(
        [
            model,
            tokenizer.chat_template,
            tokenizer.special_tokens_map,
            tokenizer.encode("a b"),
            tokenizer.init_kwargs.get(LABEL_START),
        ]
    )


def code_hash() -> str:
    """Hashes ftlaunch's source, so that any change to it makes new entries, with no version number to forget."""
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest_of([path.read_text(encoding="utf-8") for path in paths])


def cached(key: str, build: Callable[[Path], None], is_current: Callable[[Path], bool] = lambda _: True) -> Path:
    """The entry's folder, which `build` fills first if need be. Launches that want the same entry wait for one.

    `is_current` checks an entry against what no key can hold: the files that its rows name. After a kill, `build` gets
    its folder back as it left it.
    """
    folder = cache_root() / "data" / key
    if _is_whole(folder) and is_current(folder):
        with suppress(OSError):
            os.utime(folder)
        return folder
    with writing_entry(folder):
        if not (_is_whole(folder) and is_current(folder)):
            is_continued = _fill(folder, build)
            if is_continued and not is_current(folder):
                _fill(folder, build)
    return folder


@contextmanager
def writing_entry(folder: Path) -> Iterator[None]:
    """Holds the lock of an entry of the cache, and names the cache if that cannot be written."""
    _evict(folder.parent)
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _wait_for(FileLock(folder.with_suffix(".lock"))):
            yield
    except OSError as failure:
        raise refuse(
            "disk_full" if failure.errno in (errno.ENOSPC, errno.EDQUOT) else "access",
            f"the prepared data cannot be written to {folder.parent}: {failure.strerror or failure}",
            "set FTLAUNCH_CACHE to a folder that is writable and has room",
        ) from None


def _fill(folder: Path, build: Callable[[Path], None]) -> bool:
    """Builds an entry beside its place, and then moves it in. Returns whether an earlier launch had begun it."""
    unfinished = folder.with_suffix(".unfinished")
    is_continued = unfinished.exists()
    unfinished.mkdir(exist_ok=True)
    os.utime(unfinished)
    try:
        build(unfinished)
    except (Refusal, OSError) as problem:
        was_killed = isinstance(problem, Refusal) and problem.findings[0].code == "host_out_of_memory"
        if not was_killed:
            shutil.rmtree(unfinished, ignore_errors=True)
        raise
    shutil.rmtree(unfinished / progress.FOLDER, ignore_errors=True)
    with atomic_directory(folder) as staging:
        for file in unfinished.iterdir():
            rename(file, staging / file.name)
    unfinished.rmdir()
    return is_continued


def _wait_for(lock: FileLock) -> AbstractContextManager[object]:
    while True:
        try:
            return lock.acquire(WAIT_NOTICE_SECONDS)
        except Timeout:  # The supervisor takes output as a sign of life.
            print("Waiting for another launch that prepares the same data", file=sys.stderr, flush=True)


def _evict(entries: Path) -> None:
    """Removes entries that went unused. Runs lose nothing: each has its own links to its tokens."""
    for entry in filter(Path.is_dir, entries.glob("[0-9a-f]" * 32 + "*")):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > UNUSED_SECONDS:
                shutil.rmtree(entry)
                if not entry.suffix:
                    entry.with_suffix(".lock").unlink()


def _is_whole(folder: Path) -> bool:
    try:
        expected = read_manifest(folder).get("xxh3_128")
    except Refusal:
        return False
    return bool(expected) and not first_difference(folder, expected or {})
