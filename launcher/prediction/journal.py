"""Keeps `predict`'s answers until the last, so that an interruption costs little."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

Entry = dict[str, Any]
"""A row's `file` and `line`, its new columns, and perhaps a `problem`."""


class Journal:
    """JSON lines: a key for all that the answers depend on, and then an entry for each row."""

    def __init__(self, path: Path, key: str) -> None:
        self.path = path
        self.done = 0
        heading = json.dumps(key).encode() + b"\n"
        with path.open("a+b") as file:
            file.seek(0)
            if file.readline() != heading:
                file.truncate(0)
                file.write(heading)
                return
            size = len(heading)
            for line in file:
                if not line.endswith(b"}\n") or b"\0" in line:  # A crash tore it.
                    break
                size += len(line)
                self.done += 1
            file.truncate(size)

    def add(self, entries: list[Entry]) -> None:
        with self.path.open("ab") as file:
            file.write("".join(json.dumps(entry) + "\n" for entry in entries).encode())
        self.done += len(entries)

    def entries(self) -> Iterator[Entry]:
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))
