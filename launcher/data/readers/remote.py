"""Files in an object store, or wherever else fsspec reaches. Each is fetched once, when its rows are first needed."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import uuid4

from fsspec.core import url_to_fs

from ftlaunch.common.files import atomic_directory, cache_root, digest_of
from ftlaunch.common.terminal import install_extra, reason_of
from ftlaunch.common.urls import CREDENTIAL, CREDENTIAL_FIX, EXTRAS
from ftlaunch.data.cache import writing_entry
from ftlaunch.findings import Refusal, refuse

VERSION_FILE = ".version"
VERSION_FIELDS = ("ETag", "etag", "generation", "blob_id", "mtime", "LastModified", "last_modified", "Last-Modified")
"""Under one of these, a file system says when or with what a file was last written."""


@dataclass
class RemoteFile:
    files: Any
    """Its file system."""
    key: str
    version: str
    """Changes whenever the file does."""

    @cached_property
    def url(self) -> str:
        return str(self.files.unstrip_protocol(self.key))

    @cached_property
    def local(self) -> Path:
        """Where its copy lies once it is fetched."""
        return cache_root() / "objects" / digest_of(self.url) / PurePosixPath(self.key).name

    def fetch(self) -> Path:
        """Makes sure that the copy is of this version. A kill costs only the file that was under way."""
        folder = self.local.parent
        if not self._is_here():
            with writing_entry(folder):
                if not self._is_here():
                    self._download()
        with suppress(OSError):
            os.utime(folder)
        return self.local

    def _is_here(self) -> bool:
        with suppress(OSError):
            return self.local.exists() and self.local.with_name(VERSION_FILE).read_text("utf-8") == self.version
        return False

    def _download(self) -> None:
        with atomic_directory(self.local.parent) as staging:
            with _asking(self.url):
                self.files.get_file(self.key, str(staging / self.local.name))
            (staging / VERSION_FILE).write_text(self.version, "utf-8")


def list_files(url: str) -> tuple[list[RemoteFile], str | None]:
    """Returns the files that a URL names, matches or holds. If it is a folder's, the second value is its key."""
    if CREDENTIAL.search(url):
        raise refuse(
            "config", "the data's URL holds a credential or a query, which the run would store", CREDENTIAL_FIX
        )
    try:
        files, key = url_to_fs(url)
    except (ImportError, ValueError) as problem:
        extra = EXTRAS.get(url.partition("://")[0])
        fix = install_extra(extra) if extra else "name a file, or a URL such as s3://bucket/corpus/*.parquet"
        raise refuse("data_missing", f"{url} cannot be opened ({reason_of(problem)})", fix) from None
    folder = None
    with _asking(url):
        files.invalidate_cache()
        info = _info_of(files, key)
        if not info:
            found = files.glob(key, detail=True)
        elif info["type"] == "file":
            found = {key: info}
        else:
            folder = key
            found = files.find(key, detail=True)
    named = sorted(name for name, info in found.items() if info["type"] == "file" and not name.endswith("/"))
    return [RemoteFile(files, name, _version_of(found[name])) for name in named], folder


def _info_of(files: Any, key: str) -> dict[str, Any] | None:
    """Returns None for a glob. As on a disk, a file whose name only looks like one is taken as it is."""
    try:
        return None if "*" in key else dict(files.info(key))
    except FileNotFoundError:
        if "[" in key:
            return None
        raise


def _version_of(info: dict[str, Any]) -> str:
    """A file of which the store says nothing is fetched again every time."""
    mark = next((info[field] for field in VERSION_FIELDS if info.get(field)), None)
    return f"{info.get('size')} {mark or uuid4()}"


@contextmanager
def _asking(url: str) -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except Exception as problem:  # Each file system raises errors of its own.
        if isinstance(problem, OSError) and problem.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        fix = "check the address, and that this machine's credentials may list and read there"
        is_absent = isinstance(problem, FileNotFoundError) and not isinstance(problem.__cause__, OSError)
        why = "does not exist" if is_absent else f"cannot be read ({reason_of(problem.__cause__ or problem)})"
        raise refuse("data_missing", f"{url} {why}", fix) from None
