"""The script's side of its link to the supervisor: orders and answers in, and heartbeats and messages out."""

from __future__ import annotations

import json
import os
import struct
import time
from pathlib import Path
from typing import Any

REFUSED = 2
STOPPED = 75
POLL_SECONDS = 0.01


class Link:
    """All nodes share `folder`. Heartbeats go to a folder of this node's own supervisor."""

    def __init__(self) -> None:
        self.folder = Path(os.environ["FTLAUNCH_ATTACH"])
        self.orders: dict[str, Any] = json.loads((self.folder / "orders.json").read_text(encoding="utf-8"))
        self._heartbeat_file = Path(os.environ["FTLAUNCH_HEARTBEATS"]) / f"beat-{os.getpid()}"
        self._heartbeat: Any = None
        self._phase = "LOADING"
        self._count = 0
        self.step = 0

    def send(self, kind: str, **fields: Any) -> None:
        line = json.dumps({"time": time.time(), "event": kind, **fields}) + "\n"
        with (self.folder / "messages.jsonl").open("ab") as file:
            file.write(line.encode())

    def ask(self, kind: str, **fields: Any) -> dict[str, Any]:
        """Sends a message, and waits for the supervisor's answer."""
        name = f"answer-{os.urandom(8).hex()}.json"
        self.send(kind, answer_file=name, **fields)
        while not self.has(name):
            time.sleep(POLL_SECONDS)
        return dict(json.loads((self.folder / name).read_text(encoding="utf-8")))

    def has(self, name: str) -> bool:
        """Returns whether the supervisor has left this file. It lists them, since NFS remembers a missing name."""
        return any(file.name == name for file in self.folder.iterdir())

    def beat(self, phase: str | None = None) -> None:
        if not self._heartbeat:
            if not self._heartbeat_file.parent.is_dir():  # The command itself has gone to another node, with srun.
                return
            self._heartbeat = self._heartbeat_file.open("wb", buffering=0)
        self._phase = phase or self._phase
        self._count += 1
        self._heartbeat.seek(0)
        values = self._count, self.orders["phases"][self._phase], self.step, 0, False
        self._heartbeat.write(struct.pack(self.orders["heartbeat"], *values))

    def stop_beating(self) -> None:
        if self._heartbeat:
            self._heartbeat.close()
            self._heartbeat_file.unlink()
            self._heartbeat = None
