"""What a whole run will take: time, money and disk."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from ftlaunch.config.schema import Config
from ftlaunch.data.batches import steps_between_evaluations, total_steps
from ftlaunch.planning import speed
from ftlaunch.planning.lr_search import USUAL_TRIALS, trial_steps
from ftlaunch.planning.memory import GIB
from ftlaunch.planning.plan import ASSUMED_EXAMPLES, Plan, PlannerInputs
from ftlaunch.planning.saving import SLOW_DISK_BYTES_PER_SECOND, checkpoint_gib, disk_gib

STARTING_SECONDS = 12
LOADING_BYTES_PER_SECOND = 500e6
SAMPLED_TOKENS = 100
MEASURED_DOUBT = 1.2
SCORING_SHARE = 1 / 3
"""What a forward pass costs, of a training pass."""


@dataclass(frozen=True, kw_only=True)
class Times:
    """In seconds."""

    start: float
    step: float
    evaluation: float
    samples: float


@dataclass(frozen=True, kw_only=True)
class Forecast:
    basis: Literal["measured", "estimated"]
    seconds: float
    low: float
    high: float
    price_per_hour: float | None
    disk_gib: float

    def cost(self, seconds: float) -> float | None:
        return None if self.price_per_hour is None else round(self.price_per_hour * seconds / 3600, 2)

    def as_json(self) -> dict[str, Any]:
        times = {"estimate_seconds": self.seconds, "low_seconds": self.low, "high_seconds": self.high}
        time = {name: round(seconds, 1) for name, seconds in times.items()} | {"basis": self.basis}
        return {"time": time, "cost": self.cost(self.seconds), "disk_gib": math.ceil(100 * self.disk_gib) / 100}


def forecast(inputs: PlannerInputs, plan: Plan, measured: Times | None = None) -> Forecast:
    """From the first step on, without failures or downloads."""
    config = inputs.config
    times = measured or _estimated(inputs, plan)
    steps = total_steps(config, inputs.sizes.examples)
    evaluations = 1 + math.ceil(steps / (steps_between_evaluations(config, inputs.sizes.examples, steps) or steps))
    saving = checkpoint_gib(config, inputs.shape, plan.weights) * GIB / SLOW_DISK_BYTES_PER_SECOND
    seconds = times.start + steps * times.step + evaluations * times.evaluation + times.samples + saving
    if config.train.lr == "auto":  # Each trial loads the model, trains, and scores as many rows as it has trained on.
        trial = trial_steps(config, inputs.sizes.examples, steps) * times.step * (1 + SCORING_SHARE)
        seconds += USUAL_TRIALS * (_loading_seconds(inputs) + trial)
    doubt = MEASURED_DOUBT if measured else speed.rates_of(inputs, plan).doubt
    return Forecast(
        basis="measured" if measured else "estimated",
        seconds=seconds,
        low=seconds / doubt,
        high=seconds * doubt,
        price_per_hour=config.hardware.price_per_hour,
        disk_gib=disk_gib(inputs, plan.weights),
    )


def _loading_seconds(inputs: PlannerInputs) -> float:
    return inputs.shape.parameters * inputs.shape.stored_bytes / LOADING_BYTES_PER_SECOND


def assumed_examples(config: Config) -> int:
    """Returns how many examples a forecast without data covers."""
    return config.train.max_steps * config.batch_size if config.train.max_steps else ASSUMED_EXAMPLES


def _estimated(inputs: PlannerInputs, plan: Plan) -> Times:
    config = inputs.config
    held_out = math.ceil(inputs.sizes.held_out / plan.data_parallel)
    step = speed.step_seconds(inputs, plan)
    passes = 1 + config.task_spec.needs_reference(config.trainer_args)
    scoring = passes * speed.forward_seconds(inputs, plan, held_out)
    return Times(
        start=STARTING_SECONDS + _loading_seconds(inputs),
        step=step,
        evaluation=step * inputs.sizes.held_out / config.batch_size if config.task_spec.generates else scoring,
        samples=SAMPLED_TOKENS * speed.token_seconds(inputs, plan) if held_out else 0,
    )
