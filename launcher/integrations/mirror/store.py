"""The mirror's files, through fsspec, and the index that says which of them count.

A file has the same path as in the run folder. One that replaces another waits under `.incoming/` until the index names
it, so the index always describes one whole moment of the run, however a sender dies.
"""

import json
import os
import posixpath
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import IO, Any

import xxhash
from fsspec.callbacks import Callback
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from ftlaunch.common.serialization import from_json, to_json
from ftlaunch.common.terminal import reason_of
from ftlaunch.findings import refuse

FORMAT = 1
INDEX = ".mirror.json"
INCOMING = ".incoming"
PIECE_BYTES = 2**23
MOST_PARTS = 10_000
"""Of an object in S3."""


@dataclass(frozen=True)
class Content:
    size: int
    xxh3_128: str


Files = dict[str, Content]
"""By path in the run folder."""


@dataclass(frozen=True)
class Index:
    format: int = FORMAT
    files: Files = field(default_factory=dict)


def read_content(source: IO[bytes], size: int, target: IO[bytes] | None = None) -> Content:
    """Hashes up to `size` bytes, and copies them on the way."""
    digest = xxhash.xxh3_128()
    left = size
    while piece := source.read(min(left, PIECE_BYTES)):
        digest.update(piece)
        left -= len(piece)
        if target:
            target.write(piece)
            print("..", end="", file=sys.stderr)  # What a child prints shows its parent that it gets on.
    return Content(size - left, digest.hexdigest())


def content_of(path: Path, size: int = sys.maxsize) -> Content:
    with path.open("rb") as file:
        return read_content(file, size)


class Store:
    def __init__(self, url: str) -> None:
        self.url = url
        self.undeleted: str | None = None
        """Why a file could not be removed. That holds nothing up, so it is noted and not raised."""
        if "://" in url:
            self._files, self._root = url_to_fs(url)
        else:  # fsspec would read a `::` in a folder's name as a chain of file systems.
            self._files = LocalFileSystem()
            self._root = Path(url).as_posix()

    def _path(self, name: str) -> str:
        self._files.invalidate_cache()  # Another machine may have written since.
        return posixpath.join(self._root, name)

    @contextmanager
    def _writing(self, name: str) -> Iterator[IO[bytes]]:
        self._make_folder_of(name)
        with self._files.open(self._path(name), "wb") as file:
            yield file
            if isinstance(self._files, LocalFileSystem):
                file.flush()
                os.fsync(file.fileno())

    def _make_folder_of(self, name: str) -> None:
        if not self._files.async_impl:  # An object store has no folders, and would make a bucket.
            self._files.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)

    def _move(self, name: str, to: str) -> None:
        self._make_folder_of(to)
        if self._files.async_impl:  # An object store's `mv` takes the path for a glob.
            self._files.cp_file(self._path(name), self._path(to))
            self.remove(name)
        else:
            self._files.mv(self._path(name), self._path(to))

    def names_in(self, folder: str) -> list[str]:
        try:
            paths = self._files.ls(self._path(folder), detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(path) for path in paths if not path.endswith("/")]

    def remove(self, name: str) -> None:
        """Removes one file. `rm` would take its path for a glob, and on S3 pass over a failure."""
        try:
            self._files.rm_file(self._path(name))
        except FileNotFoundError:
            pass
        except (ConnectionError, TimeoutError):
            raise
        except OSError as problem:
            self.undeleted = reason_of(problem)

    def remove_if_empty(self, folder: str) -> None:
        if not self._files.async_impl:
            with suppress(OSError):
                self._files.rmdir(self._path(folder))

    def keep_if_edited(self, name: str, known: Collection[Content | None]) -> None:
        """Gives a file another name, unless it has one of the contents that were sent."""
        try:
            data = self._files.cat_file(self._path(name))
        except FileNotFoundError:
            return
        found = Content(len(data), xxhash.xxh3_128_hexdigest(data))
        if found not in known:
            stem, ending = posixpath.splitext(name)
            self._move(name, f"{stem}-kept-{found.xxh3_128[:6]}{ending}")

    def read_json(self, name: str) -> Any:
        try:
            return json.loads(self._files.cat_file(self._path(name)))
        except FileNotFoundError:
            return None

    def write_json(self, name: str, value: Any) -> None:
        staging = name if self._files.async_impl else f"{name}.new"  # An object appears whole by itself.
        with self._writing(staging) as file:
            file.write(to_json(value).encode())
        if staging != name:
            self._move(staging, name)

    def read_index(self) -> Files:
        try:
            stored = self.read_json(INDEX) or {"format": FORMAT}
            if stored["format"] > FORMAT:
                raise refuse("mirror", f"{self.url} was written by a newer ftlaunch", "upgrade ftlaunch")
            files = from_json(Index, stored).files
            if any(path.anchor or ".." in path.parts for path in map(PureWindowsPath, files)):
                raise ValueError("it names a file outside the run")
        except (ValueError, TypeError, KeyError) as problem:
            message = f"{INDEX} in {self.url} is damaged ({reason_of(problem)})"
            raise refuse("mirror", message, "copy the run from there by hand, and give it a new mirror") from None
        return files

    def put(self, name: str, content: Content, source: Path, *, replaces: bool) -> None:
        place = _incoming(name, content) if replaces else name
        if "s3" in self._files.protocol and content.size > 2 * PIECE_BYTES:
            self._put_in_parts(place, content, source)
        else:
            with source.open("rb") as file, self._writing(place) as target:
                if read_content(file, content.size, target) != content:
                    raise _damaged(name)

    def _put_in_parts(self, name: str, content: Content, source: Path) -> None:
        """Sends several parts at once, where an open file would send one at a time. Large files never change."""
        if content_of(source) != content:
            raise _damaged(name)
        part_bytes = max(PIECE_BYTES, -(-content.size // MOST_PARTS))
        alive = Callback(hooks={"alive": lambda *_: print("..", end="", file=sys.stderr)})
        self._files.put_file(str(source), self._path(name), callback=alive, chunksize=part_bytes)

    def get(self, name: str, content: Content, target: Path) -> bool:
        """Says whether the file came whole."""
        target.parent.mkdir(parents=True, exist_ok=True)
        for place in (name, _incoming(name, content)):
            with suppress(FileNotFoundError), self._files.open(self._path(place)) as source, target.open("wb") as file:
                if read_content(source, content.size, file) == content:
                    file.flush()
                    os.fsync(file.fileno())
                    return True
        return False

    def commit(self, files: Files) -> None:
        self.write_json(INDEX, Index(files=files))
        self.settle(files)

    def settle(self, files: Files) -> None:
        """Moves the replacements that the index names into place, and drops those that it never came to name."""
        wanted = {_incoming(name, content): name for name, content in files.items()}
        for waiting in (f"{INCOMING}/{each}" for each in self.names_in(INCOMING)):
            if waiting in wanted:
                self._move(waiting, wanted[waiting])
            else:
                self.remove(waiting)


def _incoming(name: str, content: Content) -> str:
    return f"{INCOMING}/{xxhash.xxh3_128_hexdigest(f'{name} {content.xxh3_128}'.encode())}"


def _damaged(name: str) -> ValueError:
    return ValueError(f"{name} is damaged in the run folder, or changed while it was sent")
