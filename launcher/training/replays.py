"""Computes a suspect step again before its update, to tell faulty hardware from odd data."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import torch
from torch.distributed.tensor import DTensor

from ftlaunch.data.batches import rows_of_step
from ftlaunch.failures.causes import FaultyDeviceError, SilentCorruptionError
from ftlaunch.training.context import Context

REPLAY_EVERY = 200
WINDOW, STEPS_TO_WARN = 50, 5
HIGH_NORM, LOW_NORM, HIGH_LOSS = 3, 0.1, 2
EXACT, ROUNDING = 1e-6, 0.05
"""How far two computations of a step may differ, with deterministic kernels and without."""
LARGEST_WITNESS = 2**22


@dataclass(frozen=True)
class Reading:
    """One computation of a step's gradient."""

    loss: float
    norm: float
    own: torch.Tensor
    """From the `Witness`: of this rank's work, before the ranks' gradients were averaged."""


@dataclass
class RecentSteps:
    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)

    def is_above(self, reading: Reading) -> bool:
        is_steep = any(self.norms) and reading.norm > HIGH_NORM * max(self.norms)
        return is_steep or (bool(self.losses) and abs(reading.loss) > HIGH_LOSS * max(self.losses) + 1)

    def is_below(self, reading: Reading) -> bool:
        return reading.norm < LOW_NORM * min(self.norms, default=0)

    def add(self, reading: Reading) -> None:
        self.losses, self.norms = [*self.losses, abs(reading.loss)][-WINDOW:], [*self.norms, reading.norm][-WINDOW:]


class Witness:
    """Sums this rank's loss and its gradient of the first weights, where an error on the way back to them shows."""

    def __init__(self, context: Context, model: torch.nn.Module) -> None:
        self._is_wanted, self._sum = context.world > 1, torch.zeros((), device=context.device)
        own = (each for each in model.parameters() if each.requires_grad and not isinstance(each, DTensor))
        for weight in [each for each in own if each.numel() <= LARGEST_WITNESS][:2] if self._is_wanted else []:
            weight.register_hook(self.add)

    def add(self, value: torch.Tensor | None) -> None:
        if self._is_wanted and value is not None:
            self._sum += value.detach().abs().sum()

    def take(self) -> torch.Tensor:
        total, self._sum = self._sum, torch.zeros_like(self._sum)
        return total


class Replays:
    def __init__(self, context: Context, is_pure: bool, check_weights: Callable[[], None]) -> None:
        """`is_pure`: nothing but the hardware can make a step differ from its replay."""
        self._context, self._is_pure, self._check_weights = context, is_pure, check_weights
        self._tolerance = EXACT if context.plan.deterministic else ROUNDING
        self.recent, self._was_high = RecentSteps(), False

    def check(self, step: int, first: Reading, replay: Callable[[], Reading | None]) -> None:
        """Raises `SilentCorruptionError`, or leaves the gradient in place. `replay` gives None if its plan shrank."""
        overflowed = not math.isfinite(first.norm)  # fp16 would skip the step, which a fault must not bring about.
        is_high = not overflowed and self.recent.is_above(first)
        is_low = self.recent.is_below(first) and not self._context.config.task_spec.generates
        # Without determinism, mere rounding may decide whether a step overflows.
        if (overflowed and self._context.plan.deterministic) or is_high or is_low or step % REPLAY_EVERY == 0:
            self._compare(step, first, replay)
            self._check_weights()  # A flipped bit gives the same wrong result twice.
        if is_high and not self._was_high and len(self.recent.norms) >= STEPS_TO_WARN:
            self._name_rows(step, first)
        self._was_high = is_high  # A series is about the model, not about its rows.
        if not overflowed:
            self.recent.add(first)

    def _compare(self, step: int, first: Reading, replay: Callable[[], Reading | None]) -> None:
        if not (second := replay()) or (gap := _gap(first, second)) <= self._tolerance or not (third := replay()):
            return
        # Where two replays differ as much, the recipe or a kernel does not repeat, and the first result proves nothing.
        if gap < 10 * _gap(second, third) and not (self._is_pure and gap > ROUNDING):
            return
        is_own = _relative(float(first.own), float(second.own)) > self._tolerance
        suspects = self._context.all_gather(is_own or self._context.world == 1)
        message = (
            f"step {step} gave a loss of {first.loss:.6g} and a gradient norm of {first.norm:.6g}, "
            f"but {second.loss:.6g} and {second.norm:.6g} when it was computed again"
        )
        accuse(self._context, suspects, message)

    def _name_rows(self, step: int, reading: Reading) -> None:
        examples = self._context.train_rows
        rows = [examples.origin(row) for row in rows_of_step(self._context.config, len(examples), step)]
        message = (
            f"step {step} stands out (loss {reading.loss:.3g}, gradient norm {reading.norm:.3g}; lately at most "
            f"{max(self.recent.losses):.3g} and {max(self.recent.norms):.3g}), and a replay shows no hardware fault"
        )
        fix = f"look at its rows: {', '.join(rows[:8])}" + (", ..." if len(rows) > 8 else "")
        self._context.event("warning", code="loss_spike", message=message, fix=fix, step=step, rows=rows)


def accuse(context: Context, suspects: list[bool], message: str) -> NoReturn:
    """Ends the attempt on every rank. The supervisor holds it against a device only if one rank alone is suspect."""
    if sum(suspects) != 1:
        raise SilentCorruptionError(message)
    if not suspects[context.rank]:
        context.all_gather(None)  # It never returns: the error must come from the suspect.
    raise FaultyDeviceError(f"on {context.device_name}, {message}")


def _relative(one: float, other: float) -> float:
    if not (math.isfinite(one) and math.isfinite(other)):
        return float(math.isfinite(one) != math.isfinite(other))
    return abs(one - other) / max(abs(one), abs(other), 1e-6)


def _gap(one: Reading, other: Reading) -> float:
    # GRPO's loss is a sum that cancels to about 0, so a loss is not measured against itself alone.
    return max(_relative(abs(one.loss) + 1, abs(other.loss) + 1), _relative(one.norm, other.norm))
