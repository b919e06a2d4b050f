"""When to checkpoint, and writing and restoring one."""

import time
import warnings
from dataclasses import asdict, dataclass, field
from typing import Any

from ftlaunch.common.serialization import from_json
from ftlaunch.model import internals, tensors
from ftlaunch.planning.memory import optimizer_bytes, trainable_parameters
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run import checkpoints
from ftlaunch.training.step_runner import StepRunner

FIRST_SECONDS, LONGEST_SECONDS = 30.0, 300.0
COST_SHARE = 0.01
ASSUMED_BYTES_PER_SECOND = 500e6


@dataclass
class TrainingState:
    """`state.json`. The step is the data position and the random state too: both are functions of it and the seed."""

    step: int = 0
    scheduler_steps: int = 0
    """Fewer than `step` when fp16 has skipped some."""
    scaler: dict[str, Any] | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)
    evaluated_step: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    recent: dict[str, Any] = field(default_factory=dict)
    """The range of recent steps, so that a restart judges each step as the first attempt would have."""
    sound_step: int | None = None
    """While the loss is out of its range: the last step before that."""


class Clock:
    """The interval doubles from 30 s to 5 min, and is always long enough for saving to cost about 1% of it."""

    def __init__(self, expected_cost: float, now: float) -> None:
        self._started = self._saved = now
        self._cost = expected_cost

    def is_due(self, now: float) -> bool:
        interval = min(LONGEST_SECONDS, max(FIRST_SECONDS, self._saved - self._started))
        return now - self._saved >= max(interval, self._cost / COST_SHARE)

    def note_save(self, began: float, now: float) -> None:
        self._saved, self._cost = now, now - began


class Saver:
    def __init__(self, runner: StepRunner) -> None:
        self._trainer, self._context, self._faults = runner.trainer, runner.context, runner.faults
        inputs = self._context.planner_inputs
        size = trainable_parameters(inputs) * (4 + optimizer_bytes(inputs))
        self._clock = Clock(size / ASSUMED_BYTES_PER_SECOND, time.monotonic())
        self.state = TrainingState()
        self._saved_step = self._context.job.from_step

    def is_due(self, step: int) -> bool:
        every = self._context.config.checkpoint.every_steps
        return step // every > self._saved_step // every if every else self._clock.is_due(time.monotonic())

    def save(self, step: int) -> None:
        if step == self._saved_step:
            return
        trainer, context, began = self._trainer, self._context, time.monotonic()
        context.heartbeat.beat(Phase.SAVING)
        root = context.run.checkpoints
        staging = checkpoints.staging_dir(root, step)
        staging.mkdir(parents=True, exist_ok=True)
        internals.reshard(trainer.model)
        path, scalars = tensors.write_tensors(staging, trainer.model, trainer.optimizer.optimizer, context.rank)
        self._faults.in_save(step)
        sealed = context.all_gather(checkpoints.seal(path) if path else {})
        if context.rank == 0:
            scaler = trainer.accelerator.scaler
            self.state.step, self.state.optimizer = step, scalars
            self.state.scheduler_steps = trainer.lr_scheduler.last_epoch
            self.state.scaler = scaler.state_dict() if scaler else None
            checkpoints.commit(root, step, asdict(self.state), {k: v for each in sealed for k, v in each.items()})
            context.event("checkpoint", step=step, seconds=round(time.monotonic() - began, 4))
            checkpoints.prune(root, context.config.checkpoint.keep)
        context.all_gather(None)
        self._saved_step = step
        self._clock.note_save(began, time.monotonic())

    def restore(self, step: int) -> None:
        trainer, root = self._trainer, self._context.run.checkpoints
        self.state = from_json(TrainingState, checkpoints.read_state(root, step))
        optimizer = trainer.optimizer.optimizer
        tensors.read_tensors(checkpoints.folder_of(root, step), trainer.model, optimizer, self.state.optimizer)
        if trainer.accelerator.scaler and self.state.scaler:
            trainer.accelerator.scaler.load_state_dict(self.state.scaler)
        # Replayed, not loaded, so that a run that was made longer follows its new schedule.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(self.state.scheduler_steps):
                trainer.lr_scheduler.step()
        trainer.state.global_step = step

    def restore_best(self) -> None:
        context, best = self._context, self.state.best_step
        if best is None or best == self._saved_step:
            return
        if context.all_gather(context.rank == 0 and checkpoints.verify_checkpoint(context.run.checkpoints, best))[0]:
            context.event(
                "warning", code="checkpoint_damaged", message="the best checkpoint is damaged; keeping the last"
            )
            return
        internals.reshard(self._trainer.model)
        tensors.read_tensors(checkpoints.folder_of(context.run.checkpoints, best), self._trainer.model)
        context.event("note", message=f"keeping the weights of step {best}, the best evaluation", best_step=best)
