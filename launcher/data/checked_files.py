"""Reads the files of prepared data in small blocks, and holds each block to its checksum as it is read.

So nothing has to read a large file whole before it is used, and a reader's memory does not depend on its size.
`blocks.sums` has 64 bits for each block of each file, in the order in which the manifest lists the files.
"""

import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ftlaunch.common.system import open_descriptor, read_at
from ftlaunch.common.terminal import command_line
from ftlaunch.findings import Refusal, refuse

SUMS = "blocks.sums"
DAMAGE_MARK = ".damaged"
"""A reader that meets damage leaves this file, so that the next launch checks the whole folder."""
BLOCK_BYTES = 2**16
SUM_BYTES = 8
KEPT_BLOCKS = 64
"""Of each file. A step asks for the same records several times."""
PART_BYTES = 2**22


def write_sums(folder: Path, checksums: dict[str, str]) -> None:
    """Writes the sums of these files' blocks. `checksums` are those of the whole files."""
    with (folder / SUMS).open("wb") as sums:
        for name, checksum in checksums.items():
            with (folder / name).open("rb") as file:
                number = 0
                while block := file.read(BLOCK_BYTES):
                    sums.write(_sum_of(block, number, checksum))
                    number += 1


def _sum_of(block: bytes, number: int, checksum: str) -> bytes:
    """The seed ties a block to its place and to the manifest, so that sums and tokens of other data do not pass."""
    return xxhash.xxh3_64_digest(block, int(checksum[:16], 16) ^ number)


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self.descriptor = open_descriptor(path)
        weakref.finalize(self, os.close, self.descriptor)


@dataclass
class CheckedFile:
    path: Path
    size: int
    checksum: str = ""
    """Of the whole file; empty in a folder without sums, whose files are checked whole before they are used."""
    first_sum: int = 0
    _kept: dict[int, bytes] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def listed_in(cls, manifest: dict[str, Any], path: Path) -> "CheckedFile":
        sizes = manifest["sizes"]
        if SUMS not in sizes:
            return cls(path, sizes[path.name])
        earlier = list(sizes.values())[: list(sizes).index(path.name)]
        first_sum = sum(-(-size // BLOCK_BYTES) for size in earlier)
        return cls(path, sizes[path.name], manifest["xxh3_128"][path.name], first_sum)

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedFile, (self.path, self.size, self.checksum, self.first_sum)

    def read(self, start: int, count: int) -> bytes:
        """Returns `count` bytes from `start` on, or those up to the file's end."""
        stop = min(start + count, self.size)
        first, skipped = divmod(start, BLOCK_BYTES)
        blocks = map(self._block, range(first, -(-stop // BLOCK_BYTES)))
        return b"".join(blocks)[skipped : skipped + stop - start]

    def line(self, start: int) -> bytes:
        """Returns the line that begins at `start`."""
        pieces = [self.read(start, BLOCK_BYTES - start % BLOCK_BYTES)]
        while pieces[-1] and b"\n" not in pieces[-1]:
            start += len(pieces[-1])
            pieces.append(self.read(start, BLOCK_BYTES))
        return b"".join(pieces).partition(b"\n")[0]

    def _block(self, number: int) -> bytes:
        if (block := self._kept.get(number)) is None:
            if len(self._kept) >= KEPT_BLOCKS:
                self._kept.clear()
            block = self._kept[number] = self._read_block(number)
        return block

    @cached_property
    def _file(self) -> _OpenFile:
        return _OpenFile(self.path)

    @cached_property
    def _sums(self) -> _OpenFile:
        return _OpenFile(self.path.with_name(SUMS))

    def _read_block(self, number: int) -> bytes:
        block = read_at(self._file.descriptor, number * BLOCK_BYTES, BLOCK_BYTES)
        if self.checksum:
            known = read_at(self._sums.descriptor, (self.first_sum + number) * SUM_BYTES, SUM_BYTES)
            if known != _sum_of(block, number, self.checksum):
                raise self._damaged(number)
        return block

    def _damaged(self, number: int) -> Refusal:
        folder = self.path.parent
        with suppress(OSError):
            (folder / DAMAGE_MARK).touch()
        message = f"{self.path} does not match its checksum, in the block at byte {number * BLOCK_BYTES:,}"
        fix = f"`{command_line('ftlaunch', 'resume', folder.parent)}` prepares the tokens again"
        return refuse("data_store", message, fix if folder.name == "data" else "run the command again")


class CheckedArray:
    """A file of values of one type."""

    def __init__(self, file: CheckedFile, dtype: Any) -> None:
        self._file = file
        self._dtype: np.dtype[Any] = np.dtype(dtype)

    def __len__(self) -> int:
        return self._file.size // self._dtype.itemsize

    def __getitem__(self, index: int) -> Any:
        place = range(len(self))[index]
        return self.span(place, place + 1)[0]

    def span(self, start: int, stop: int) -> NDArray[Any]:
        width = self._dtype.itemsize
        return np.frombuffer(self._file.read(start * width, (stop - start) * width), self._dtype)

    def parts(self) -> Iterator[NDArray[Any]]:
        """Yields all values, a few megabytes at a time. There is at least one part."""
        count = PART_BYTES // self._dtype.itemsize
        for start in range(0, max(1, len(self)), count):
            yield self.span(start, start + count)
