"""Reads from a run's losses whether it has diverged, learned nothing or overfitted. docs/soundness.md has the rules."""

import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ftlaunch.findings import Finding, warning

Losses = list[tuple[int, float]]
"""Steps, each with its loss."""

FIRST_STEPS = 3
WINDOW = 20
STEPS_WORSE_THAN_UNTRAINED = 4
STEPS_OUT_OF_RANGE = 12
STEPS_TO_RECOVER = 4
STEPS_TO_JUDGE = 10
FLAT = 0.001
WORSE = 0.02
OVERFITTED = 0.05


def mean_of(losses: Losses) -> float:
    return statistics.fmean(loss for _, loss in losses)


def margin(loss: float) -> float:
    """A rise that is no mere wobble."""
    return max(1.0, 0.3 * abs(loss))


def harm_margin(loss: float) -> float:
    """A rise that no healthy model shows on rows that it has learned from."""
    return 0.3 * max(1.0, abs(loss))


def ceiling(losses: Losses) -> float:
    """The top of these steps' range."""
    mean = mean_of(losses)
    return mean + max(margin(mean), 2 * statistics.pstdev(loss for _, loss in losses))


@dataclass
class LossRange:
    """Follows the training loss, and says when it has left its range and stayed out."""

    first: Losses = field(default_factory=list)
    recent: Losses = field(default_factory=list)
    best: Losses = field(default_factory=list)
    """The window with the lowest ceiling so far. A range that followed the loss up would miss a slow rise."""
    trouble: Losses = field(default_factory=list)
    """From the step that left the range, until the loss is back in it."""

    def add(self, step: int, loss: float) -> None:
        self.trouble.append((step, loss))
        if not self.best or mean_of(self.trouble[-STEPS_TO_RECOVER:]) <= ceiling(self.best):
            self._accept()
        del self.trouble[1:-WINDOW]

    def has_left(self) -> bool:
        """A ruined model soon relearns word frequencies, so a few steps worse than the untrained one are enough."""
        if not self.trouble:
            return False
        top = ceiling(self.best)
        untrained = ceiling(self.first)
        above = [loss for _, loss in self.trouble if loss > top]
        worse_than_untrained = sum(loss > untrained for loss in above)
        return worse_than_untrained >= STEPS_WORSE_THAN_UNTRAINED or len(above) >= STEPS_OUT_OF_RANGE

    def widen(self) -> None:
        """Takes the present losses as the range from now on."""
        self._accept()
        self.best = self.recent

    @property
    def sound_step(self) -> int | None:
        """While in trouble, the last step whose update is known to be sound: a loss shows the update before it."""
        return max(0, self.trouble[0][0] - 2) if self.trouble else None

    def _accept(self) -> None:
        self.first = (self.first + self.trouble)[:FIRST_STEPS]
        self.recent = (self.recent + self.trouble)[-WINDOW:]
        self.trouble = []
        if len(self.best) < WINDOW or ceiling(self.recent) < ceiling(self.best):
            self.best = self.recent


def is_flat(before: float, after: float) -> bool:
    return abs(after - before) <= FLAT * abs(before)


def not_learning(what: str, before: float, steps: int, lr: float) -> Finding:
    message = f"nothing was learned: {what} is still {before:.3f} after {steps:,} steps"
    return warning("not_learning", message, f"start a new run with more steps, or a higher train.lr than {lr:g}")


def judge_evaluations(
    evaluations: Mapping[int, Mapping[str, float]], kept: int, training: LossRange, lr: float, rows: str = "held-out"
) -> Iterator[Finding]:
    """Holds the weights of step `kept` against the original ones, and against the run's best, on these `rows`."""
    if not kept or not {0, kept} <= evaluations.keys():
        return
    name = "reward" if "reward" in evaluations[0] else "loss"
    losses = {step: event["loss"] for step, event in evaluations.items() if step <= kept}
    shown = {step: evaluations[step].get(name, loss) for step, loss in losses.items()}
    if is_flat(losses[0], losses[kept]) and kept >= STEPS_TO_JUDGE:
        yield not_learning(f"the {rows} {name}", shown[0], kept, lr)
    if _is_worse(losses[kept], losses[0], WORSE):
        message = f"the result is worse than the original: {rows} {name} {shown[0]:.3f} -> {shown[kept]:.3f}"
        yield warning("worse_than_original", message, f"start a new run with train.lr={lr / 4:g}, and check the data")
    best = min(losses, key=losses.__getitem__)
    if _is_worse(losses[kept], losses[best], OVERFITTED) and _has_fallen(training.first, training.recent):
        message = (
            f"it overfits: the training loss fell, but the held-out {name} went from "
            f"{shown[best]:.3f} at step {best:,} to {shown[kept]:.3f}"
        )
        yield warning("overfitting", message, "use train.eval_every with train.keep_best=true, or more data")


def _is_worse(loss: float, other: float, share: float) -> bool:
    return loss - other > share * abs(other) + 0.01


def _has_fallen(first: Losses, recent: Losses) -> bool:
    return bool(first) and mean_of(recent[-5:]) < 0.8 * mean_of(first)
