"""Lets a pass over the rows go on after a kill, from the last shard that it finished.

A pass appends to files, and keeps all else in one state. Every few seconds it ends a shard: the files are flushed to
disk, and their sizes are stored with the state. What the files hold beyond those sizes is cut off at the next start.
"""

import io
import os
import pickle
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Self

import xxhash

from ftlaunch.common.files import atomic_write

FOLDER = ".progress"
SHARD_SECONDS = 5.0
_DIGEST_BYTES = 16
_PLAIN_CLASSES = {
    "builtins": ("set", "frozenset", "bytearray"),
    "collections": ("Counter",),
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
    "ftlaunch.findings": ("Finding",),
    "ftlaunch.data.build": ("Written",),
    "ftlaunch.data.columns": ("Column",),
    "ftlaunch.data.rows": ("BadRow", "Number"),
    "ftlaunch.data.scan": ("_Checked", "_Surveyed"),
    "ftlaunch.data.store_writer": ("Measures",),
    "ftlaunch.data.tally": ("Counts", "_Group"),
}


class _DataUnpickler(pickle.Unpickler):
    """Builds only data, since the cache may lie on a disk that others can write to."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _PLAIN_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(f"{module}.{name} is no part of a state")
        return super().find_class(module, name)


class Progress:
    """The progress of the pass called `name`, which writes into `folder`."""

    def __init__(self, folder: Path, name: str) -> None:
        self._folder = folder
        self._record = folder / FOLDER / name
        self._record.parent.mkdir(exist_ok=True)
        self._files: dict[str, IO[bytes]] = {}
        self._saved_at = time.monotonic()
        self._sizes, state = self._load()
        self.state: Any = state
        """As it was last saved; None for a pass that begins."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def open(self, name: str) -> IO[bytes]:
        """Opens a file to append to what the saved state accounts for."""
        (self._folder / name).touch()
        file = self._files[name] = (self._folder / name).open("r+b")
        file.truncate(self._sizes.get(name, 0))
        file.seek(0, os.SEEK_END)
        return file

    def save_if_due(self, state: Any) -> None:
        if time.monotonic() - self._saved_at >= SHARD_SECONDS:
            self.save(state)

    def save(self, state: Any) -> None:
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())
        data = pickle.dumps(({name: file.tell() for name, file in self._files.items()}, state))
        atomic_write(self._record, xxhash.xxh3_128_digest(data) + data)
        self._saved_at = time.monotonic()

    def _load(self) -> tuple[dict[str, int], Any]:
        """A record that cannot be used costs only its pass."""
        with suppress(OSError, pickle.UnpicklingError):
            stored = self._record.read_bytes()
            data = stored[_DIGEST_BYTES:]
            if xxhash.xxh3_128_digest(data) == stored[:_DIGEST_BYTES]:
                sizes, state = _DataUnpickler(io.BytesIO(data)).load()
                if all((self._folder / name).stat().st_size >= size for name, size in sizes.items()):
                    return sizes, state
        self._record.unlink(missing_ok=True)
        return {}, None
