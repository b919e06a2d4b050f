"""Tells whether a model's files are still the ones that a run began with, and finds those where they were set aside."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import xxhash

from ftlaunch.common.files import checksum, digest_of
from ftlaunch.model.source import ModelFiles, weight_files


@dataclass(frozen=True)
class Identity:
    sampled: str
    """A hash of the commit, or of samples of the files."""
    whole: str = ""
    """A hash of all of the files; empty until they have been read."""
    stamp: str = ""
    """Stands for the files' sizes and times. While they stay, very large files need not be read in full again."""


def _local_files(files: ModelFiles) -> list[Path]:
    local = [] if files.revision else [Path(files.folder) / "config.json", *weight_files(files.folder)]
    return [*local, *(sorted(Path(files.adapter).glob("adapter_*")) if files.adapter else [])]


def fingerprint(files: ModelFiles) -> str:
    """`Identity.sampled`. Stored runs hold it: never change what goes in."""
    digest = xxhash.xxh3_128((files.revision or "").encode())
    for path in _local_files(files):
        size = path.stat().st_size
        with path.open("rb") as file:
            for offset in range(0, size, max(2**16, size // 256)):
                file.seek(offset)
                digest.update(file.read(2**16))
    return digest.hexdigest()


def identify(files: ModelFiles, known: Identity | None = None) -> Identity:
    paths = _local_files(files)
    sampled = fingerprint(files)
    stamp = digest_of([(status.st_size, status.st_mtime_ns) for status in map(Path.stat, paths)])
    if known and (known.sampled, known.stamp) == (sampled, stamp):
        return known
    return Identity(sampled, digest_of(list(map(checksum, paths))), stamp)


def is_same(files: ModelFiles, known: Identity) -> bool:
    try:
        return fingerprint(files) == known.sampled and (not known.whole or identify(files, known).whole == known.whole)
    except FileNotFoundError:
        return False


def find_same(files: ModelFiles, known: Identity) -> ModelFiles | None:
    """These files; or, if they were a result whose run has gone on since, that result under its new name."""
    folders = [files.folder] if files.revision else _with_earlier_results(files.folder)
    for folder, adapter in product(folders, _with_earlier_results(files.adapter) if files.adapter else [None]):
        name = files.name if folder == files.folder else folder
        if is_same(candidate := replace(files, name=name, folder=folder, adapter=adapter), known):
            return candidate
    return None


def _with_earlier_results(folder: str) -> Iterator[str]:
    yield folder
    if Path(folder).name == "model":
        yield from map(str, sorted(Path(folder).parent.glob("model-step-*")))
