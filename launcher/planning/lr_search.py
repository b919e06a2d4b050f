"""`train.lr=auto`: which rates are tried, for how long, and which one the run gets."""

import math
from dataclasses import dataclass, field

import numpy as np

from ftlaunch.config.schema import Config
from ftlaunch.data.batches import steps_per_epoch
from ftlaunch.planning.rules import highest_safe_lr

FACTOR = 3.0
"""Between neighbouring rates."""
USUAL_TRIALS = 4
MOST_TRIALS = 5
TRIALS_IN_A_RUN = 7
"""With its scoring, a trial costs a third more than its steps. So the most trials take less than the run."""
FEWEST_STEPS = 4
MOST_STEPS = 300
"""A trial has no checkpoints, so this also bounds what a crash loses."""
MOST_SCORED_ROWS = 256
HORIZON_EXPONENT = 0.2
"""The best rate falls with this power of the number of steps. docs/performance.md has the runs behind it."""
FIRST_ADAPTER_RATES = {"sft": 1e-3, "distill": 6e-4}
FIRST_ADAPTER_RATE = 3e-4
FULL_TRAINING_SHARE = 0.1


@dataclass(frozen=True)
class Trial:
    lr: float
    loss: float | None
    """On rows that it has not trained on. None if it fell far behind, or diverged, and was ended early."""
    step_losses: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Search:
    """`lr_search.json`."""

    steps: int
    """Of each trial."""
    trials: list[Trial] = field(default_factory=list)
    chosen: float | None = None

    @property
    def best(self) -> Trial | None:
        scored = [trial for trial in self.trials if trial.loss is not None]
        return min(scored, key=lambda trial: trial.loss or 0.0, default=None)


def trial_steps(config: Config, examples: int, total_steps: int) -> int:
    """Returns a trial's length. It leaves a part of the first epoch unseen, to be scored on."""
    wanted = min(MOST_STEPS, max(FEWEST_STEPS, total_steps // TRIALS_IN_A_RUN))
    return max(1, min(wanted, steps_per_epoch(config, examples) * 2 // 3))


def first_rate(config: Config) -> float:
    rate = FIRST_ADAPTER_RATES.get(config.task, FIRST_ADAPTER_RATE)
    return rate if config.lora.enabled else rate * FULL_TRAINING_SHARE


def next_rate(config: Config, search: Search) -> float | None:
    """Returns the rate to try next: a neighbour of the best so far. None once the search is over."""
    if not search.trials:
        return first_rate(config)
    if len(search.trials) >= MOST_TRIALS:
        return None
    rates = [trial.lr for trial in search.trials]
    if not search.best:
        return min(rates) / FACTOR**2
    neighbours = (search.best.lr * FACTOR, search.best.lr / FACTOR)
    untried = (rate for rate in neighbours if not any(math.isclose(rate, each) for each in rates))
    # A few steps can favour a rate that a whole run does not survive.
    return next((rate for rate in untried if rate <= highest_safe_lr(config)), None)


def choose_rate(search: Search, total_steps: int) -> float:
    """Returns the rate for the whole run: the trials' best, lowered for the run's greater length."""
    shorter = min(1.0, search.steps / total_steps)
    return float(f"{_best_for_trials(search) * shorter**HORIZON_EXPONENT:.2g}")


def _best_for_trials(search: Search) -> float:
    """Returns the lowest point of the parabola through the best trial and its neighbours, over the rate's logarithm."""
    best = search.best
    if not best:
        return min(trial.lr for trial in search.trials)
    near = [each for each in search.trials if each.loss is not None and _distance(each, best) < 1.5]
    if len(near) < 3:
        return best.lr
    square, linear, _ = np.polyfit([math.log(each.lr / best.lr) for each in near], [each.loss or 0 for each in near], 2)
    return best.lr * math.exp(-linear / (2 * square)) if square > 1e-9 else best.lr


def _distance(one: Trial, other: Trial) -> float:
    return abs(math.log(one.lr / other.lr, FACTOR))
