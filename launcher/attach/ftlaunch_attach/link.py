"""The script's side of its link to the supervisor: instructions in, and heartbeats and messages out."""

from __future__ import annotations

import json
import os
import struct
import time
from pathlib import Path
from typing import Any

REFUSED, STOPPED = 2, 75


class Link:
    def __init__(self) -> None:
        self.folder = Path(os.environ["FTLAUNCH_ATTACH"])
        self.orders: dict[str, Any] = json.loads((self.folder / "orders.json").read_text(encoding="utf-8"))
        self.is_first = int(os.environ.get("LOCAL_RANK", "0")) <= 0
        self.step, self._phase, self._count = 0, "LOADING", 0
        self._heartbeat: Any = None

    def send(self, kind: str, **fields: Any) -> None:
        if self.is_first:
            with (self.folder / "messages.jsonl").open("a", encoding="utf-8") as file:
                file.write(json.dumps({"time": time.time(), "event": kind, **fields}) + "\n")

    def note(self, message: str) -> None:
        self.send("note", message=message)

    def beat(self, phase: str | None = None) -> None:
        self._heartbeat = self._heartbeat or (self.folder / f"beat-{os.getpid()}").open("wb", buffering=0)
        self._phase, self._count = phase or self._phase, self._count + 1
        self._heartbeat.seek(0)
        values = self._count, self.orders["phases"][self._phase], self.step, 0, False
        self._heartbeat.write(struct.pack(self.orders["heartbeat"], *values))

    def stop_beating(self) -> None:
        if self._heartbeat:
            self._heartbeat.close()
            Path(self._heartbeat.name).unlink()
            self._heartbeat = None

    def is_asked_to(self, request: str) -> bool:
        return (self.folder / request).exists()
