"""`events.jsonl`: the run's history, one JSON object per line, append-only."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def append_event(path: Path, event: str, **fields: Any) -> None:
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
        data = path.read_bytes()
        if data and not data.endswith(b"\n"):
            os.truncate(path, data.rfind(b"\n") + 1)


class EventReader:
    """Each call of `read` returns the events written since the last."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def read(self) -> list[Event]:
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        events = []
        for line in whole.splitlines():
            with suppress(ValueError):
                if isinstance(event := json.loads(line), dict) and "event" in event:
                    events.append(event)
        return events


def of_kind(events: list[Event], kind: str) -> list[Event]:
    return [event for event in events if event["event"] == kind]


def by_step(events: list[Event], kind: str) -> dict[int, Event]:
    """The last event of this kind for each step: steps repeat after a rollback."""
    return dict(sorted({event["step"]: event for event in of_kind(events, kind)}.items()))
