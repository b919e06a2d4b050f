"""Computes a suspect step again before its update, to tell faulty hardware from odd data."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ftlaunch.common.serialization import from_json
from ftlaunch.guards.corruption import raise_corruption
from ftlaunch.training.context import Context
from ftlaunch.training.hooks import Gradient, MicroBatch, Runner, StepHook

REPLAY_EVERY = 200
WINDOW = 50
STEPS_TO_WARN = 5
HIGH_NORM = 3
LOW_NORM = 0.1
HIGH_LOSS = 2
"""A step is suspect if it differs by these factors from all others in the window."""
EXACT = 1e-6
ROUNDING = 0.05
"""How far two computations of a step may differ, with deterministic kernels and without."""
LARGEST_FINGERPRINTED_WEIGHT = 2**22


@dataclass
class RecentSteps:
    """The losses and gradient norms of the last steps."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)

    def is_above(self, gradient: Gradient) -> bool:
        has_high_norm = any(self.norms) and gradient.norm > HIGH_NORM * max(self.norms)
        has_high_loss = bool(self.losses) and abs(gradient.loss) > HIGH_LOSS * max(self.losses) + 1
        return has_high_norm or has_high_loss

    def is_below(self, gradient: Gradient) -> bool:
        return gradient.norm < LOW_NORM * min(self.norms, default=0)

    def add(self, gradient: Gradient) -> None:
        self.losses = [*self.losses, abs(gradient.loss)][-WINDOW:]
        self.norms = [*self.norms, gradient.norm][-WINDOW:]


class RankFingerprint:
    """Sums this rank's loss and its first layers' gradients, before the ranks' gradients are averaged.

    If a replay differs, the rank whose fingerprint has changed is the faulty one. An error anywhere in the backward
    pass shows in the first layers, which it reaches last.
    """

    def __init__(self, context: Context, model: torch.nn.Module) -> None:
        self._is_wanted = context.world > 1
        self._sum = torch.zeros((), device=context.device)
        if self._is_wanted:
            unsharded = (each for each in model.parameters() if each.requires_grad and not isinstance(each, DTensor))
            for weight in [each for each in unsharded if each.numel() <= LARGEST_FINGERPRINTED_WEIGHT][:2]:
                weight.register_hook(self.add)

    def add(self, value: torch.Tensor | None) -> None:
        if self._is_wanted and value is not None:
            self._sum += value.detach().abs().sum()

    def take(self) -> torch.Tensor:
        """Returns the sum, and starts a new one."""
        total = self._sum
        self._sum = torch.zeros_like(total)
        return total


class Replays(StepHook):
    """Replays each step that stands out, and one in `REPLAY_EVERY`. Raises `SilentCorruptionError` if they differ."""

    state_name = "steps"

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._tolerance = EXACT if self.context.plan.deterministic else ROUNDING
        self._fingerprint = RankFingerprint(self.context, self.recipe.model)
        self._recent = RecentSteps()
        self._was_high = False

    def before_backward(self, micro_batch: MicroBatch, loss: torch.Tensor) -> torch.Tensor:
        self._fingerprint.add(loss)
        return loss

    def before_update(self, step: int, gradient: Gradient, recompute: Callable[[], Gradient | None]) -> None:
        has_overflowed = not math.isfinite(gradient.norm)
        is_high = not has_overflowed and self._recent.is_above(gradient)
        is_low = self._recent.is_below(gradient) and not self.recipe.gradient_may_vanish
        # fp16 skips a step that overflows, which a fault must not bring about. Without determinism, rounding may.
        is_odd_overflow = has_overflowed and self.context.plan.deterministic
        if is_high or is_low or is_odd_overflow or step % REPLAY_EVERY == 0:
            self._compare(step, gradient, recompute)
            self.runner.check_weights()  # A flipped bit gives the same wrong result twice.
        self._fingerprint.take()

        # A series of high steps is about the model, not about their rows.
        if is_high and not self._was_high and len(self._recent.norms) >= STEPS_TO_WARN:
            self._warn_of_spike(step, gradient)
        self._was_high = is_high
        if not has_overflowed:
            self._recent.add(gradient)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._recent)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._recent = from_json(RecentSteps, state)

    def _compare(self, step: int, first: Gradient, recompute: Callable[[], Gradient | None]) -> None:
        """Raises if the first computation differs from two replays that agree with each other."""
        first_fingerprint = self._fingerprint.take()
        second = recompute()
        second_fingerprint = self._fingerprint.take()
        if second is None or _gap(first, second) <= self._tolerance:
            return
        third = recompute()
        if third is None:
            return
        gap = _gap(first, second)
        # Where two replays differ as much, the recipe or a kernel does not repeat, and the first result proves nothing.
        if gap < 10 * _gap(second, third) and not (self.recipe.is_pure and gap > ROUNDING):
            return

        has_changed = _relative(float(first_fingerprint), float(second_fingerprint)) > self._tolerance
        suspects = self.context.all_gather(has_changed or self.context.world == 1)
        message = (
            f"step {step} gave a loss of {first.loss:.6g} and a gradient norm of {first.norm:.6g}, "
            f"but {second.loss:.6g} and {second.norm:.6g} when it was computed again"
        )
        raise_corruption(self.context, suspects, message)

    def _warn_of_spike(self, step: int, gradient: Gradient) -> None:
        examples = self.context.train_rows
        rows = [examples.origin(row) for row in self.context.rows_of_step(step)]
        message = (
            f"step {step} stands out (loss {gradient.loss:.3g}, gradient norm {gradient.norm:.3g}; lately at most "
            f"{max(self._recent.losses):.3g} and {max(self._recent.norms):.3g}), and a replay shows no hardware fault"
        )
        fix = f"look at its rows: {', '.join(rows[:8])}" + (", ..." if len(rows) > 8 else "")
        self.context.event("warning", code="loss_spike", message=message, fix=fix, step=step, rows=rows)


def _relative(one: float, other: float) -> float:
    """Returns the difference of two numbers as a share of the larger. It is 1 if only one of them is finite."""
    if not (math.isfinite(one) and math.isfinite(other)):
        return float(math.isfinite(one) != math.isfinite(other))
    return abs(one - other) / max(abs(one), abs(other), 1e-6)


def _gap(one: Gradient, other: Gradient) -> float:
    """Returns how far two computations of a step differ. 1 is added to the losses, since GRPO's cancels to about 0."""
    return max(_relative(abs(one.loss) + 1, abs(other.loss) + 1), _relative(one.norm, other.norm))
