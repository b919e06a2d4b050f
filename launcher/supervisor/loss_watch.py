"""Watches the losses of one training in someone's script. docs/your-script.md has the rules."""

import math
from collections.abc import Iterator
from itertools import pairwise

from ftlaunch.findings import Finding, error, warning
from ftlaunch.run.learning import FIRST_STEPS, WINDOW, Losses, LossRange, ceiling, mean_of

ROUNDING = 0.01
LAST_STEPS = 5
FALLEN = 0.8
LOWER_THE_RATE = "start a new run with a quarter of the learning rate"


class LossWatch:
    """It lasts through restarts, so it also sees whether a step comes out as it did before."""

    def __init__(self) -> None:
        self._losses: dict[int, float] = {}
        self._range = LossRange()
        self._are_comparable = True
        self._has_warned = False

    def remember(self, step: int, loss: float) -> None:
        """Takes a loss of an earlier launch."""
        self._losses[step] = loss

    def go_back_to(self, step: int, *, are_comparable: bool = True) -> None:
        """Prepares for the steps after `step`, which may have been taken before in the same way or in another."""
        self._are_comparable = are_comparable
        self._range = LossRange()
        kept = [(each, loss) for each, loss in sorted(self._losses.items()) if each <= step]
        for each, loss in kept[:FIRST_STEPS] + kept[FIRST_STEPS:][-10 * WINDOW :]:
            self._range.add(each, loss)

    def compare(self, step: int, loss: float) -> Iterator[Finding]:
        before = self._losses.get(step)
        if self._are_comparable and before is not None and not math.isclose(before, loss, rel_tol=ROUNDING):
            self._are_comparable = False
            message = f"the script does not resume exactly: step {step} had a loss of {before:.4g}, and now {loss:.4g}"
            fix = "look for random draws without a seed, and for state outside the trainer and its callbacks"
            yield warning("inexact_resume", message, fix)

    def add(self, step: int, loss: float) -> Iterator[Finding]:
        """Only warns: harder rows raise the loss too, and a healthy script must not be stopped."""
        self._losses[step] = loss
        losses = self._range
        losses.add(step, loss)
        if losses.has_left():
            message = (
                f"the loss left its range in step {losses.trouble[0][0]}: it was about {mean_of(losses.best):.3g}, "
                f"and is now {mean_of(losses.trouble):.3g}"
            )
            losses.widen()
            self._has_warned = True
            yield warning("diverged", message, f"stop the run, and {LOWER_THE_RATE}")

    def verdict(self, last_step: int, *, loss_shows_result: bool) -> Iterator[Finding]:
        """Holds the end of a training against its start. With shuffled rows, a far higher loss proves a worse model."""
        losses = [(step, loss) for step, loss in sorted(self._losses.items()) if step <= last_step]
        if len(losses) < FIRST_STEPS:
            return
        first = _before_any_spike(losses)
        last = losses[len(first) :][-LAST_STEPS:]
        if not last:
            return
        start = mean_of(first)
        end = mean_of(last)
        if loss_shows_result and min(loss for _, loss in last) > ceiling(first) and end > 2 * abs(start) + 1:
            yield error(
                "diverged", f"the model ended ruined: its loss went from {start:.3g} to {end:.3g}", LOWER_THE_RATE
            )
        elif self._has_warned:
            return
        elif sum(loss > ceiling(first) for _, loss in last) > max(1, len(last) / 2):
            yield warning("diverged", f"the loss ended at {end:.3g}, far above its first {start:.3g}", LOWER_THE_RATE)
        elif end > FALLEN * start and (spike := _spike(losses, first)):
            message = (
                f"the loss left its range in step {spike[0]}, reached {spike[1]:.3g}, "
                f"and ended at {end:.3g}, no better than its first {start:.3g}"
            )
            yield warning("diverged", message, LOWER_THE_RATE)


def _before_any_spike(losses: Losses) -> Losses:
    """Returns the first steps that stand for the untrained model. A ruinous rate shows from the second on."""
    first = losses[:1]
    for step, loss in losses[1:FIRST_STEPS]:
        if loss > ceiling(first):
            break
        first.append((step, loss))
    return first


def _spike(losses: Losses, first: Losses) -> tuple[int, float] | None:
    """Finds two steps in a row that were worse than the untrained model, one of them by far."""
    top = ceiling(first)
    for (step, loss), (_, following) in pairwise(losses):
        if min(loss, following) > top and max(loss, following) > top + abs(mean_of(first)):
            return step, max(loss, following)
    return None
