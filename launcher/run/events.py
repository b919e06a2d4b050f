"""`events.jsonl`: the run's history, one JSON object per line, append-only."""

import json
import math
import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from ftlaunch.common.secrets import redacted

Event = dict[str, Any]
BLOCK_BYTES = 2**16
NEEDED_NUMBERS = {
    "attempt": ("from_step",),
    "step": ("step", "seconds"),
    "eval": ("step", "loss"),
    "checkpoint": ("step",),
    "end": ("step",),
    "upload": ("step",),
}
NEEDED_TEXTS = {"end": "status", "upload": "repo", "warning": "message", "note": "message", "refresh": "message"}
OWN_WORDS = ("status", "cause", "action", "code")
"""Fields that programs read, which must not change because a password happens to be the same word."""


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def append_event(path: Path, event: str, **fields: Any) -> None:
    fields |= {name: redacted(text) for name, text in fields.items() if isinstance(text, str) and name not in OWN_WORDS}
    line = json.dumps({"time": round(time.time(), 3), "event": event, **fields}) + "\n"
    with path.open("ab", buffering=0) as file:
        start = file.tell()
        data = line.encode()
        if file.write(data) < len(data):
            file.truncate(start)
            raise OSError(28, "No space left on device", str(path))


def drop_torn_line(path: Path) -> None:
    """Removes the half line that a power cut can leave, to which the next event would be glued."""
    with suppress(FileNotFoundError):
        whole = sum(map(len, EventReader(path).blocks()))
        if whole < path.stat().st_size:
            os.truncate(path, whole)


def objects_in(block: bytes) -> list[dict[str, Any]]:
    """The lines that are JSON objects, whatever their fields."""
    try:
        values = from_json(b"[%b]" % block.rstrip().replace(b"\n", b","))  # Much faster than line by line.
    except ValueError:
        values = []
        for line in block.splitlines():
            with suppress(ValueError):
                values.append(json.loads(line))
    return [value for value in values if isinstance(value, dict)]


def events_in(block: bytes) -> list[Event]:
    """Leaves out damaged lines, so that no reader has to doubt an event's own fields."""
    return list(filter(_is_whole, objects_in(block)))


def _is_whole(event: dict[str, Any]) -> bool:
    kind = event.get("event")
    return (
        isinstance(kind, str)
        and all(is_number(event.get(name)) for name in ("time", *NEEDED_NUMBERS.get(kind, ())))
        and isinstance(event.get(NEEDED_TEXTS.get(kind, "event")), str)
    )


def lines_of_kind(block: bytes, kinds: str) -> bytes:
    """The lines whose kind matches the pattern `kinds`, found without parsing the others."""
    found = (match.start() for match in re.finditer(f'"event": ?"(?:{kinds})'.encode(), block))
    return b"".join(block[block.rfind(b"\n", 0, at) + 1 : block.index(b"\n", at) + 1] for at in found)


class EventReader:
    """Each call reads on from where the last one ended."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def blocks(self) -> Iterator[bytes]:
        """Whole lines, a few hundred at a time."""
        try:
            file = self._path.open("rb")
        except FileNotFoundError:
            return
        with file:
            file.seek(self._offset)
            while data := file.read(BLOCK_BYTES) + file.readline():
                if whole := data[: data.rfind(b"\n") + 1]:
                    self._offset += len(whole)
                    yield whole
                if whole != data:
                    return

    def read(self, *kinds: str) -> list[Event]:
        """All events, or those of these kinds."""
        pattern = "|".join(f'{kind}"' for kind in kinds)
        blocks = (lines_of_kind(block, pattern) if kinds else block for block in self.blocks())
        return [event for block in blocks for event in events_in(block)]


def first_voided_step(event: Event) -> int | None:
    """Returns the step from which on all earlier events no longer count, if this event takes the run back there.

    An attempt voids what follows its checkpoint. A step voids any earlier try of itself, and what followed that.
    """
    if event.get("event") == "attempt" and is_number(event.get("from_step")):
        return int(event["from_step"]) + 1
    if event.get("event") == "step" and is_number(event.get("step")):
        return int(event["step"])
    return None
