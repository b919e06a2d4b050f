"""Signs of progress from a worker's main thread, and the watchdog that misses them."""

import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path

import psutil

LAYOUT = struct.Struct("<4q?")
FIRST_LIMIT_SECONDS = 300.0
LEAST_LIMIT_SECONDS = 30.0
PACE_FACTOR = 10
LEAST_IDLE_SECONDS = 15.0
"""Slow storage can hold a loading or saving process still for this long."""
LEAST_FLUSH_SECONDS = 300.0
"""A process that waits for the disk to take what it has written shows no sign of life."""
LONGEST_BUSY_SECONDS = 3600.0
"""An endless loop is busy too, so being busy cannot excuse silence for ever."""
CONNECTING_SECONDS = 120.0


class Phase(IntEnum):
    LOADING = 0
    WARMING_UP = 1
    TRAINING = 2
    EVALUATING = 3
    SAVING = 4
    CONNECTING = 5
    CAPTURING = 6


@dataclass(frozen=True)
class Beat:
    count: int = 0
    phase: int = Phase.LOADING
    step: int = 0
    """The step being worked on."""
    micro_batch_size: int = 0
    """Examples in the current forward pass."""
    is_waiting: bool = False
    """The worker is in a collective, while loading or saving."""

    @property
    def may_wait_for_others(self) -> bool:
        return self.is_waiting or self.phase not in (Phase.LOADING, Phase.SAVING)


class HeartbeatWriter:
    def __init__(self, path: Path) -> None:
        self._file = path.open("wb", buffering=0)
        self._count = 0
        self.phase = Phase.LOADING
        self.step = 0
        self.micro_batch_size = 0
        self._is_waiting = False

    def beat(self, phase: Phase | None = None) -> None:
        self.phase = self.phase if phase is None else phase
        self._count += 1
        self._file.seek(0)
        self._file.write(LAYOUT.pack(self._count, self.phase, self.step, self.micro_batch_size, self._is_waiting))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Marks a collective. A rank spins while it waits in NCCL, which must not pass for work."""
        was_waiting = self._is_waiting
        self._is_waiting = True
        self.beat()
        try:
            yield
        finally:
            self._is_waiting = was_waiting
            self.beat()


def read_beat(path: Path) -> Beat:
    try:
        return Beat(*LAYOUT.unpack(path.read_bytes()))
    except (OSError, struct.error):
        return Beat()


def work_done(pid: int, may_spin: bool) -> float:
    """Grows while a worker computes, reads or writes: in CPU seconds, with 10 MB counting as one."""
    total = 0.0
    with suppress(psutil.Error):
        worker = psutil.Process(pid)
        for each in (worker, *worker.children(recursive=True)):  # compilers run as children
            total += 0 if may_spin and each is worker else sum(each.cpu_times()[:2])
            if hasattr(each, "io_counters"):
                counters = each.io_counters()
                total += (counters.read_bytes + counters.write_bytes) / 1e7
    return total


def data_sent() -> float:
    """Gigabytes through this host's network: the only sign of life in a long broadcast between nodes."""
    counters = psutil.net_io_counters()
    return (counters.bytes_sent + counters.bytes_recv) / 1e9 if counters else 0


class Watchdog:
    """Ranks wait for each other, so the run hangs only when none of them has made progress."""

    def __init__(self, hang_seconds: float | None, now: float | None = None, *, ranks_spin: bool = False) -> None:
        self._fixed_limit = hang_seconds
        # Where CPU time cannot show that a slow phase is alive, it gets as long as a run without a pace.
        self._least_idle = FIRST_LIMIT_SECONDS if ranks_spin and not hang_seconds else LEAST_IDLE_SECONDS
        self._longest_gap: float | None = None
        self._beats: Sequence[Beat] = ()
        self._work = self._work_at_beat = 0.0
        self.last_beat = self.last_progress = time.monotonic() if now is None else now

    @property
    def limit(self) -> float:
        if self._fixed_limit:
            return self._fixed_limit
        if self._longest_gap is None:
            return FIRST_LIMIT_SECONDS
        return max(LEAST_LIMIT_SECONDS, PACE_FACTOR * self._longest_gap)

    def start_over(self, now: float) -> None:
        """Forgets the silence so far, as after a job was suspended."""
        self.last_beat = now
        self.last_progress = now

    def is_hung(self, beats: Sequence[Beat], work: float, now: float) -> bool:
        was_training = bool(self._beats) and all(beat.phase == Phase.TRAINING for beat in self._beats)
        if beats != self._beats:
            if self._beats and all(beat.phase in (Phase.WARMING_UP, Phase.TRAINING) for beat in self._beats):
                self._longest_gap = max(self._longest_gap or 0, now - self.last_beat)
            self._beats = beats
            self.last_beat = now
            self.last_progress = now
            self._work = self._work_at_beat = work
            return False
        if was_training:
            return now - self.last_progress > self.limit
        # Loading, the first step, evaluation and saving take as long as they take, while the workers keep busy.
        if abs(work - self._work) > 1 and now - self.last_beat < max(LONGEST_BUSY_SECONDS, self.limit):
            self._work = work
            self.last_progress = now
        if all(beat.phase == Phase.CONNECTING for beat in beats):
            return now - self.last_progress > max(self._fixed_limit or CONNECTING_SECONDS, LEAST_IDLE_SECONDS)
        idle = max(self.limit, self._least_idle)
        if not self._fixed_limit and any(beat.phase == Phase.SAVING for beat in beats):
            # A second more for each unit of work, which lets a large file be flushed at 10 MB/s.
            idle = max(idle, LEAST_FLUSH_SECONDS + min(self._work - self._work_at_beat, LONGEST_BUSY_SECONDS))
        return now - self.last_progress > idle
