"""The base of every guard: the points at which the step and the loop let it look, and what it may answer."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch

from ftlaunch.data.store import Examples
from ftlaunch.training.lr_cuts import LrCuts
from ftlaunch.training.recipe import Recipe, StepResult


@dataclass(frozen=True)
class MicroBatch:
    """One forward and backward pass of a step, on this rank."""

    step: int
    number: int
    """Among this rank's passes of the step, from 0."""
    tokens: int
    is_replay: bool
    """Whether the step is being computed again."""


@dataclass(frozen=True)
class Gradient:
    """One computation of a step's gradient. It is the same on every rank."""

    loss: float
    norm: float
    """Before clipping. It is infinite or NaN if fp16 has overflowed."""


@dataclass(frozen=True)
class Divergence:
    """A guard's verdict that training has gone wrong. Every rank must reach it in the same step.

    The loop then does what `recovery.on_divergence` says: it stops, warns, or goes back with a lower rate.
    """

    last_good_step: int
    message: str
    fix: str
    safer_lr: float | None = None
    """None where the rate is not to blame."""


@dataclass(frozen=True)
class Refresh:
    """One rank's request that the run be saved, and go on in fresh workers."""

    cause: str
    message: str


class Runner(Protocol):
    """What a guard may ask of the step runner. Every rank must make the same calls."""

    recipe: Recipe
    lr_cuts: LrCuts

    def evaluate_rows(self, examples: Examples, rows: Sequence[int]) -> dict[str, float]:
        """Returns the present weights' mean `loss` and other figures on these rows of a split."""

    def check_weights(self) -> None:
        """Calls every guard's `check_weights`."""


class StepHook:
    """Watches training. A guard overrides the methods that it needs, which are listed in the order of their calls.

    Every rank makes its own guards and calls them at the same points, so they may use `context.all_gather`, except
    inside a micro-batch. A guard may warn with `context.warn`, return a verdict from `after_step`, or raise an error,
    which ends the attempt. It must change neither the weights nor the gradients.

    Attributes:
        runner: Evaluates rows.
        recipe: Has the model, the optimizer, and in `args` the trainer's settings, such as `max_grad_norm`.
        context: Has the settings, the data, the rank and the history.
    """

    state_name: ClassVar[str | None] = None
    """The key under which checkpoints keep `state_dict()`; None for a guard that needs nothing after a restart."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.recipe = runner.recipe
        self.context = runner.recipe.context

    @classmethod
    def applies_to(cls, recipe: Recipe) -> bool:
        """Says whether this run gets the guard."""
        return True

    def before_training(self) -> None:
        """Is called before step 1, while the model has its starting weights."""

    def around_forward(self, micro_batch: MicroBatch) -> AbstractContextManager[object]:
        """Returns a context that is entered around the recipe's `loss`."""
        return nullcontext()

    def before_backward(self, micro_batch: MicroBatch, loss: torch.Tensor) -> torch.Tensor:
        """Gets a micro-batch's summed loss, a scalar on the device, and returns it."""
        return loss

    def before_update(self, step: int, gradient: Gradient, recompute: Callable[[], Gradient | None]) -> None:
        """Is called when the step's gradient is complete and clipped.

        `recompute` replaces the gradient with a new computation of it. It returns None if memory ran out meanwhile,
        after which the two round differently.
        """

    def step_figures(self) -> dict[str, float]:
        """Returns figures to add to the event of the step that has just been taken."""
        return {}

    def after_step(self, step: int, result: StepResult) -> Divergence | Refresh | None:
        """Is called after the update, once the step's event is written."""
        return None

    def check_weights(self) -> None:
        """Raises if the weights are corrupt. It is called before each checkpoint, and when a guard has a suspicion."""

    def last_good_step(self, step: int) -> int | None:
        """While a divergence is suspected, returns the step to go back to, so that its checkpoint is kept."""
        return None

    def state_dict(self) -> dict[str, Any]:
        """Returns, as JSON, what the guard needs to judge the next steps alike after a restart. Rank 0's is stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Takes back what `state_dict` returned; or an empty dictionary, if the checkpoint has nothing for it."""

    def during_save(self, step: int) -> None:
        """Is called by the thread that writes a checkpoint, before that checkpoint is whole."""

    def after_training(self, step: int, kept_step: int) -> None:
        """Is called when training has ended at `step`, and the model holds the result: the weights of `kept_step`."""
