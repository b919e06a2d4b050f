"""`lr_cuts.json`: the steps after which `recovery.on_divergence=lower_lr` has lowered the learning rate.

A cut names its step, not a checkpoint, so the result does not depend on when checkpoints happened to be written.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.findings import refuse
from ftlaunch.run.folder import RunFolder


@dataclass(frozen=True)
class Cut:
    after_step: int
    share: float
    """Of the rate that the schedule gives."""


class LrCuts:
    def __init__(self, run: RunFolder) -> None:
        self._file = run.path / "lr_cuts.json"
        try:
            self.cuts = from_json(list[Cut], read_json(self._file)) if self._file.exists() else []
        except ValueError:
            raise refuse("run", f"{self._file} is damaged", "restore it from a copy") from None

    def share_at(self, step: int) -> float:
        return min((cut.share for cut in self.cuts if step > cut.after_step), default=1.0)

    def add(self, cut: Cut) -> None:
        self.cuts.append(cut)
        write_json(self._file, self.cuts)

    @contextmanager
    def applied(self, optimizer: Any, step: int) -> Iterator[None]:
        """Lowers the rate for one update. Some schedules compute each rate from the last, so that is put back."""
        rates = [group["lr"] for group in optimizer.param_groups]
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate * self.share_at(step)
        yield
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
