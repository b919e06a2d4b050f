"""Turns what any training loop prints into steps of the run, and notices when its loss has become NaN."""

import math
import re
import time
from collections import deque
from dataclasses import dataclass
from enum import IntEnum

from ftlaunch.common.terminal import one_line
from ftlaunch.supervisor.progress_lines import Reading, read_line

NANS_IN_A_ROW = 10
"""A loop may pass over a few batches whose loss is NaN."""


class Source(IntEnum):
    """Where steps come from. Once a loop has printed one kind, the lower kinds no longer count."""

    NONE = 0
    MENTION = 1
    """A step without a loss, as in `saved step 500`."""
    EPOCH = 2
    """An epoch's loss. An epoch then counts as a step."""
    BAR = 3
    """A progress bar without a loss."""
    REPORT = 4
    """A step with its loss."""


@dataclass
class Step:
    step: int | None
    """None for a loop that prints only losses."""
    seconds: float
    loss: float | None
    lr: float | None
    starts_a_phase: bool = False
    """The count began anew, and no new epoch explains that."""


class PrintedSteps:
    """Serves one attempt. `take` runs in the thread that copies the output, and the rest in the supervisor's."""

    def __init__(self, pattern: str | None, epoch_offsets: dict[int, int]) -> None:
        """`epoch_offsets` lasts through restarts. It holds what is added to the printed steps of each epoch."""
        self._pattern = re.compile(pattern) if pattern else None
        self._epoch_offsets = epoch_offsets
        self._lines: deque[tuple[float, str, Reading]] = deque()
        self._source = Source.NONE
        self._epoch: int | None = None
        self._last: Reading | None = None
        self._last_epoch: int | None = None
        self._last_time = time.monotonic()
        self._first_printed = 0
        self._offset = 0
        self._loose_loss: float | None = None
        self._nans: set[object] = set()
        self._most_nans_survived = 0
        self.nan_line = ""
        """The first of the NaN losses that the output ends with so far."""
        self.has_finite_loss = False
        self.first_step: int | None = None
        self.step: int | None = None
        self.total_steps: int | None = None

    def take(self, line: str) -> None:
        if reading := read_line(line, self._pattern):
            self._lines.append((time.monotonic(), line, reading))

    def pass_over(self) -> None:
        """Drops the lines that were printed since the last `read`."""
        self._lines.clear()

    def read(self) -> list[Step]:
        """Returns the steps that were printed since the last call."""
        steps = []
        for _ in range(len(self._lines)):
            moment, line, reading = self._lines.popleft()
            self._epoch = self._epoch if reading.epoch is None else reading.epoch
            self._watch_for_nan(line, reading)
            step = self._count(moment, reading)
            if step and not self._nans:  # Steps that have learned nothing are no progress.
                steps.append(step)
        return steps

    def is_nan_for_good(self, *, has_ended: bool) -> bool:
        """Returns whether the loss has stayed NaN for longer than this loop has ever come back from."""
        patience = self._most_nans_survived if has_ended else max(NANS_IN_A_ROW - 1, 2 * self._most_nans_survived)
        return len(self._nans) > patience

    def _watch_for_nan(self, line: str, reading: Reading) -> None:
        if reading.loss is None:
            return
        if math.isfinite(reading.loss):
            self._most_nans_survived = max(self._most_nans_survived, len(self._nans))
            self._nans.clear()
            self.nan_line = ""
            self.has_finite_loss = True
        else:  # A bar, or several ranks, may show one step many times.
            self._nans.add(object() if reading.step is None else (self._epoch, reading.step))
            self.nan_line = self.nan_line or one_line(line, 300)

    def _count(self, moment: float, reading: Reading) -> Step | None:
        source = _source_of(reading)
        if reading.step is None and reading.loss is not None and self._source in (Source.BAR, Source.NONE):
            self._loose_loss = reading.loss  # It belongs to the bar's step.
        if not source and not self._source and reading.loss is not None and math.isfinite(reading.loss):
            return Step(None, 0.0, reading.loss, reading.lr)
        if not source or source < self._source:
            return None
        if source == Source.EPOCH:
            reading = Reading(step=reading.epoch, total=reading.epochs, loss=reading.loss, lr=reading.lr)
        if source > self._source:
            self._source = source
            self._last = None
            self.first_step = None
        assert reading.step is not None
        epoch = self._epoch if source >= Source.BAR else None
        starts_a_phase = False
        if not self._last:
            self._first_printed = reading.step
            self._offset = self._offset_at_start(epoch)
        elif epoch != self._last_epoch and reading.step <= (self._last.step or 0):
            self._start_anew()
        elif self._has_started_anew(reading.step) and source >= Source.EPOCH:
            self._start_anew()
            starts_a_phase = True
        elif reading.step <= (self._last.step or 0):
            return None
        self._last = reading
        self._last_epoch = epoch
        if epoch is not None:
            self._epoch_offsets[epoch] = self._offset
        return self._step_of(moment, reading, starts_a_phase)

    def _offset_at_start(self, epoch: int | None) -> int:
        """A loop that counts each epoch's steps anew may have resumed in any epoch."""
        offsets = self._epoch_offsets
        earlier = [each for each in offsets if epoch is not None and each <= epoch]
        if not earlier or epoch is None:
            return 0
        known = max(earlier)
        return offsets[known] + (epoch - known) * (offsets[known] - offsets.get(known - 1, offsets[known]))

    def _has_started_anew(self, printed: int) -> bool:
        """Ranks that print in turn go back by a step or so. A new count goes back to its beginning."""
        assert self._last and self._last.step is not None
        return printed < self._last.step - 1 and printed <= max(1, min(self._first_printed, self._last.step // 2))

    def _start_anew(self) -> None:
        assert self._last and self._last.step is not None
        self._offset += max(
            self._last.total or 0, self._last.step + (self._first_printed == 0 and not self._last.is_bar)
        )

    def _step_of(self, moment: float, reading: Reading, starts_a_phase: bool) -> Step:
        step = self._offset + (reading.step or 0)
        seconds = (moment - self._last_time) / max(1, step - self.step) if self.step is not None else 0.0
        loss = self._loose_loss if reading.loss is None else reading.loss
        self._loose_loss = None
        self._last_time = moment
        self.step = step
        self.first_step = step if self.first_step is None else self.first_step
        if reading.total:
            is_by_epoch = self._offset and reading.epochs and not starts_a_phase
            self.total_steps = max(
                self._offset + reading.total, reading.total * (reading.epochs or 0) * bool(is_by_epoch)
            )
        return Step(
            step,
            round(seconds, 5),
            loss if loss is not None and math.isfinite(loss) else None,
            reading.lr,
            starts_a_phase,
        )


def _source_of(reading: Reading) -> Source:
    if reading.step is None:
        return Source.EPOCH if reading.epoch is not None and reading.loss is not None else Source.NONE
    if reading.loss is not None:
        return Source.REPORT
    return Source.BAR if reading.is_bar else Source.MENTION
