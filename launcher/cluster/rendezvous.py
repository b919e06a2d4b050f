"""Several supervisors, which meet through torch's elastic rendezvous and talk through its store."""

import math
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

from torch.distributed import DistError, PrefixStore, Store, TCPStore  # type: ignore[attr-defined]
from torch.distributed.elastic.rendezvous import RendezvousParameters
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import create_rdzv_handler

from ftlaunch.cluster.group import Group, NodeLost
from ftlaunch.cluster.placement import Placement

POLL_SECONDS = 0.02
PULSE_SECONDS = 0.5
SHORT_TIMEOUT_SECONDS = 5
GOODBYE = ""
"""The last that a supervisor says. No JSON is empty."""


@cache  # A sweep's runs share one store: a new one on the same port would race with the end of the old.
def _connect(address: str, port: int, rank: int, size: int, seconds: float) -> Store:
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":  # torchrun's own rendezvous has made a store.
        return PrefixStore("ftlaunch", TCPStore(address, port, timeout=timedelta(seconds=seconds)))
    endpoint = f"[{address}]:{port}" if ":" in address else f"{address}:{port}"
    parameters = RendezvousParameters("static", endpoint, "ftlaunch", size, size, rank=rank, timeout=math.ceil(seconds))
    return create_rdzv_handler(parameters).next_rendezvous().store


class StoreGroup(Group):
    def __init__(self, placement: Placement, wait_seconds: float) -> None:
        super().__init__(placement)
        self._wait = wait_seconds
        self._exchanges = self._round = self._progress_seen = 0
        self._pulses: dict[int, tuple[int, float]] = {}
        self._names = [f"rank {index}" for index in range(self.size)]
        self._closed = threading.Event()
        self._others = [index for index in range(self.size) if index != placement.index]
        with self._contact(f"not every node reached {placement.address}:{placement.port} within {wait_seconds:g} s"):
            root = _connect(placement.address, placement.port, placement.index, self.size, wait_seconds)
            self._store = PrefixStore(self._agree_on_launch(root), root)
        threading.Thread(target=self._pulse, daemon=True).start()
        self._names = self._exchange(placement.node_name)

    def _agree_on_launch(self, store: Store) -> str:
        """Finds a prefix that only this launch knows: torchrun's store outlives its restarts."""
        mine = uuid.uuid4().hex
        deadline = time.monotonic() + self._wait
        store.set(f"hello/{self.placement.index}", mine)
        missing = [0]
        while time.monotonic() < deadline:
            if self.is_leader:
                missing = [index for index in self._others if not store.check([f"{mine}/joined/{index}"])]
                if not missing:
                    return mine
                for index in missing:
                    if store.check([f"hello/{index}"]):
                        store.set(f"welcome/{store.get(f'hello/{index}').decode()}", mine)
            elif store.check([f"welcome/{mine}"]):
                launch = store.get(f"welcome/{mine}").decode()
                store.set(f"{launch}/joined/{self.placement.index}", "")
                return launch
            time.sleep(POLL_SECONDS)
        raise NodeLost(f"rank {', '.join(map(str, missing))} did not join within {self._wait:g} s")

    @contextmanager
    def _contact(self, otherwise: str = "") -> Iterator[None]:
        try:
            yield
        except DistError as problem:
            raise NodeLost(otherwise or f"contact with {self._names[0]} is lost") from problem

    def _pulse(self) -> None:
        with suppress(DistError):
            while not self._closed.is_set():
                self._store.add(f"pulse/{self.placement.index}", 1)
                self._closed.wait(PULSE_SECONDS)

    def _check_alive(self, index: int) -> None:
        count = self._store.add(f"pulse/{index}", 0)
        now = time.monotonic()
        if self._pulses.get(index, (None,))[0] != count:
            self._pulses[index] = count, now
        elif now - self._pulses[index][1] > self._wait:
            raise NodeLost(f"{self._names[index]} has not answered for {self._wait:g} s (recovery.node_wait_seconds)")

    def _exchange(self, text: str) -> list[str]:
        self._exchanges += 1
        self._pulses.clear()
        keys = [f"exchange/{self._exchanges}/{index}" for index in range(self.size)]
        with self._contact():
            self._store.set(keys[self.placement.index], text)
            for index, key in enumerate(keys):
                while not self._store.check([key]):
                    self._check_alive(index)
                    time.sleep(POLL_SECONDS)
            texts = [self._store.get(key).decode() for key in keys]
        if text != GOODBYE and GOODBYE in texts:
            raise NodeLost(f"{self._names[texts.index(GOODBYE)]} has left the run")
        return texts

    def begin_round(self, number: int) -> None:
        self._round = number

    def raise_alarm(self) -> None:
        with self._contact():
            self._store.set(f"alarm/{self._round}", "")

    def is_alarmed(self) -> bool:
        with self._contact():
            return self._store.check([f"alarm/{self._round}"])

    def others_progressed(self, progressed_here: bool) -> bool:
        with self._contact():
            count = self._store.add("progress", int(progressed_here))
        by_others = count - self._progress_seen > int(progressed_here)
        self._progress_seen = count
        return by_others

    def shorten_timeout(self) -> None:
        self._wait = min(self._wait, SHORT_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Waits until the leader has had its say: launchers end every rank when one exits with an error."""
        with suppress(NodeLost):
            self.shorten_timeout()
            self._exchange(GOODBYE)
            if self.is_leader:
                time.sleep(10 * POLL_SECONDS)  # It may host the store, which the others are still reading.
        self._closed.set()
