"""One launch at a time writes to a mirror. It renews its claim while it lives, since a lost machine releases none."""

import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from typing import Self

import psutil

from ftlaunch.common.serialization import from_json
from ftlaunch.findings import refuse
from ftlaunch.integrations.mirror.store import Store

CLAIM = ".writer.json"
RENEW_SECONDS = 5.0
STALE_SECONDS = 15.0
OWN_MIRROR = "give each job a checkpoint.mirror of its own"


@dataclass(frozen=True)
class Writer:
    host: str
    pid: int
    started: float

    @classmethod
    def this_process(cls) -> Self:
        process = psutil.Process()
        return cls(socket.gethostname(), process.pid, process.create_time())

    def is_running_here(self) -> bool:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            return process.create_time() == self.started and process.status() != psutil.STATUS_ZOMBIE
        return False


class Claim:
    def __init__(self, store: Store, writer: Writer) -> None:
        self._store = store
        self._writer = writer
        self._lock = threading.Lock()
        self._is_held = False

    def hold(self) -> None:
        """Takes or renews the claim, or refuses. A launch that was replaced while it was silent never takes it back."""
        with self._lock:
            stored = self._store.read_json(CLAIM)
            if stored is None and (names := [name for name in self._store.names_in("") if not name.startswith(".")]):
                message = f"{self._store.url} is not a mirror, and holds {names[0]}"
                raise refuse("mirror", message, "set checkpoint.mirror to a place that is empty or new")
            other = from_json(Writer | None, (stored or {}).get("writer"))  # type: ignore[arg-type]
            if other and other != self._writer and (self._is_held or self._is_alive(other, stored)):
                message = f"{self._store.url} is in use by another run, process {other.pid} on {other.host}"
                raise refuse("mirror", message, f"wait for that run, or {OWN_MIRROR}")
            self._store.write_json(CLAIM, {"writer": asdict(self._writer), "renewed": time.time()})
            self._is_held = True

    def release(self) -> None:
        with self._lock:
            if (self._store.read_json(CLAIM) or {}).get("writer") == asdict(self._writer):
                self._store.write_json(CLAIM, {"writer": None})

    @contextmanager
    def renewed(self) -> Iterator[None]:
        is_over = threading.Event()

        def renew() -> None:
            while not is_over.wait(RENEW_SECONDS):
                with suppress(Exception):  # Whoever is about to write calls `hold`, and learns of it.
                    self.hold()

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()

    def _is_alive(self, other: Writer, stored: object) -> bool:
        if other.host == self._writer.host:
            return other.is_running_here()
        deadline = time.monotonic() + STALE_SECONDS  # Watched, since two machines' clocks need not agree.
        while (is_same := self._store.read_json(CLAIM) == stored) and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 5)
        return not is_same
