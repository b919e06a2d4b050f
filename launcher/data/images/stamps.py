"""Notes the size and time of each image file that prepared data was made from, to see later whether it still holds."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from ftlaunch.data.images.files import path_of

FILE = "image_files.jsonl"
MISSING = [-1, -1]


def stamp_line(file: int, source: str, folder: Path) -> str:
    return json.dumps([file, source, _stamp(source, folder)]) + "\n"


def _stamp(source: str, folder: Path) -> list[int]:
    try:
        status = path_of(source, folder).stat()
    except (OSError, ValueError):
        return MISSING
    return [status.st_size, status.st_mtime_ns]


def changed_stamps(prepared: Path, folders: Sequence[Path]) -> Iterator[list[int]]:
    """The present stamps that differ from the noted ones. `folders` are where each data file's paths start now."""
    if (prepared / FILE).exists():
        with (prepared / FILE).open(encoding="utf-8") as lines:
            for file, source, before in map(json.loads, lines):
                if (now := _stamp(source, folders[file])) != before:
                    yield now
