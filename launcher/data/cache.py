"""Keeps prepared data between launches. An entry is complete, or it does not exist."""

import errno
import json
import os
import shutil
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock

from ftlaunch.common.system import flush_to_disk, rename
from ftlaunch.data.store import read_manifest
from ftlaunch.findings import Refusal, refuse

UNUSED_SECONDS = 30 * 24 * 3600


def cache_root() -> Path:
    if own := os.environ.get("FTLAUNCH_CACHE"):
        return Path(own).expanduser().absolute()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache")) / "ftlaunch"


def tokenizer_hash(tokenizer: Any) -> str:
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    model = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    return key_of([model, tokenizer.chat_template, tokenizer.special_tokens_map, tokenizer.encode("a b")])


def code_hash() -> str:
    """Any change to how data is prepared makes new entries, with no version number to forget."""
    paths = sorted(path for path in Path(__file__).parent.glob("*.py") if path.name != "batches.py")
    return key_of([path.read_text(encoding="utf-8") for path in paths])


def key_of(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def cached(key: str, build: Callable[[Path], None]) -> Path:
    """The entry's folder, which `build` fills first if need be. Launches that want the same entry wait for one."""
    folder = cache_root() / "data" / key
    if _is_whole(folder):
        with suppress(OSError):
            os.utime(folder)
        return folder
    _evict(folder.parent)
    staging = folder.with_suffix(f".{os.getpid()}.partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                for remains in [folder, *folder.parent.glob(f"{key}.*.partial")]:
                    shutil.rmtree(remains, ignore_errors=True)
                staging.mkdir()
                build(staging)
                for path in staging.iterdir():
                    flush_to_disk(path)
                rename(staging, folder)
    except OSError as failure:
        raise refuse(
            "disk_full" if failure.errno in (errno.ENOSPC, errno.EDQUOT) else "access",
            f"the prepared data cannot be written to {folder.parent}: {failure.strerror or failure}",
            "set FTLAUNCH_CACHE to a folder that is writable and has room",
        ) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    return folder


def _evict(entries: Path) -> None:
    """Runs lose nothing by this: each has its own links to its tokens."""
    for entry in entries.glob("[0-9a-f]" * 32):
        with suppress(OSError):
            if time.time() - entry.stat().st_mtime > UNUSED_SECONDS:
                shutil.rmtree(entry)
                entry.with_suffix(".lock").unlink()


def _is_whole(folder: Path) -> bool:
    try:
        read_manifest(folder)
    except Refusal:
        return False
    return True
