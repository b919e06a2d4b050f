"""What happens between steps: events, evaluations, checkpoints, and leaving in order."""

import math
import time
from typing import Any

import torch
from transformers import TrainerCallback

from ftlaunch.data.batches import seed_of, steps_per_generation
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.model import internals
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.events import by_step
from ftlaunch.training.gauges import Gauges
from ftlaunch.training.recipe import Recipe
from ftlaunch.training.saving import Saver


class StopTraining(Exception):
    """Ends the Trainer's loop on every rank at once, with everything saved. Its argument is the worker's last word."""


class BetweenSteps(TrainerCallback):  # type: ignore[misc]
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._context = recipe, recipe.context
        self._gauges = Gauges(self._context)
        self._growth: tuple[str, str] | None = None
        self._began, self._lr = 0.0, 0.0
        self.saver = Saver(recipe)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        step = self._context.job.from_step
        if step:
            self.saver.restore(step)
        elif 0 in by_step(self._context.run.events(), "eval"):
            self.saver.state.evaluated_step = 0
        self._after(step)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()
        self._lr = self._recipe.lr_scheduler.get_last_lr()[0]

    def on_step_end(self, *_: Any, **__: Any) -> None:
        step, result = self._recipe.state.global_step, self._recipe.step_result
        self._growth = self._gauges.read() or self._growth
        figures = {name: value for name, value in result.values.items() if math.isfinite(value)}
        seconds = round(time.perf_counter() - self._began, 5)
        memory = round(self._gauges.gib, 3)
        self._context.event(
            "step", step=step, **figures, tokens=result.tokens, seconds=seconds, lr=self._lr, memory_gib=memory
        )
        self._after(step)

    def _after(self, step: int) -> None:
        """A restart comes through here again at its checkpoint's step, and does what had not been done."""
        context, state, train = self._context, self.saver.state, self._context.config.train
        is_last = step >= context.record.total_steps
        if step % steps_per_generation(context.config) and not is_last:
            return  # The completions in use are not part of a checkpoint.
        is_periodic = bool(train.eval_every) and step % (train.eval_every or 1) < steps_per_generation(context.config)
        if len(context.eval_rows) and state.evaluated_step != step and (step == 0 or is_last or is_periodic):
            self._evaluate(step)
        if is_last or (train.patience and state.evaluations_since_best >= train.patience):
            if not is_last:
                context.event("note", message=f"stopping early: no better evaluation since step {state.best_step}")
            self.saver.save(step)
            raise StopTraining("finished")
        is_best = train.keep_best and state.best_step == step
        self._save_or_leave(step, is_best or self.saver.is_due(step))

    def _save_or_leave(self, step: int, wants_save: bool = False) -> None:
        context = self._context
        stops, growths, saves = zip(
            *context.gather((context.job.stop_file.exists(), self._growth, wants_save)), strict=True
        )
        growth = next((each for each in growths if each), None)
        if any(stops) or growth or any(saves):
            self.saver.save(step)
        if any(stops):
            raise StopTraining("stopped")
        if growth:
            context.event("refresh", step=step, cause=growth[0], message=growth[1])
            raise StopTraining("refresh")

    def _evaluate(self, step: int) -> None:
        context, state = self._context, self.saver.state
        context.heartbeat.beat(Phase.EVALUATING)
        torch.manual_seed(seed_of(context.config.train.seed))
        self._recipe.model_wrapped.eval()
        figures = self._recipe.held_out(between_batches=lambda: self._save_or_leave(step))
        internals.reshard(self._recipe.model)
        if not math.isfinite(loss := figures["loss"]):
            raise NonFiniteError(f"the held-out loss is {loss} at step {step}")
        context.event("eval", step=step, **figures)
        state.evaluated_step = step
        if step and (state.best_loss is None or loss < state.best_loss):
            state.best_step, state.best_loss, state.evaluations_since_best = step, loss, 0
        elif step:
            state.evaluations_since_best += 1
