"""The training loop: steps, and between them events, evaluations, checkpoints and stops."""

import math
import time

from ftlaunch.data.batches import steps_per_generation
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run.events import by_step
from ftlaunch.run.job import ExitReason
from ftlaunch.training.gauges import Gauges
from ftlaunch.training.saving import Saver
from ftlaunch.training.step_runner import StepRunner


class StopTraining(Exception):
    """Ends the loop on every rank at once, with everything saved. It may come in the middle of an evaluation."""

    def __init__(self, reason: ExitReason) -> None:
        self.reason = reason


class TrainingLoop:
    def __init__(self, runner: StepRunner) -> None:
        self._runner, self._context = runner, runner.context
        self._gauges, self._saver = Gauges(self._context), Saver(runner)
        self._growth: tuple[str, str] | None = None

    def run(self) -> ExitReason:
        """Trains from the job's checkpoint. Once `finished`, the model holds the weights of the result."""
        context, step = self._context, self._context.job.from_step
        if step:
            self._saver.restore(step)
        elif 0 in by_step(context.run.events(), "eval"):
            self._saver.state.evaluated_step = 0
        try:
            while not self._after(step):
                step += 1
                self._step(step)
        except StopTraining as stop:
            return stop.reason
        self._saver.save(step)
        if context.config.train.keep_best:
            self._saver.restore_best()
        return "finished"

    def _step(self, step: int) -> None:
        began, lr = time.perf_counter(), self._runner.trainer.lr_scheduler.get_last_lr()[0]
        result = self._runner.step(step)
        self._growth = self._gauges.read() or self._growth
        figures = {name: value for name, value in result.values.items() if math.isfinite(value)}
        seconds, gib = round(time.perf_counter() - began, 5), round(self._gauges.gib, 3)
        self._context.event("step", step=step, **figures, tokens=result.tokens, seconds=seconds, lr=lr, memory_gib=gib)

    def _after(self, step: int) -> bool:
        """Evaluates and saves as is due, and says whether training is over. A restart does here what was not done."""
        context, state, train = self._context, self._saver.state, self._context.config.train
        is_last = step >= context.record.total_steps
        if step % steps_per_generation(context.config) and not is_last:
            return False  # The completions in use are not part of a checkpoint.
        is_periodic = bool(train.eval_every) and step % (train.eval_every or 1) < steps_per_generation(context.config)
        if len(context.eval_rows) and state.evaluated_step != step and (step == 0 or is_last or is_periodic):
            self._evaluate(step)
        if is_last:
            return True
        if train.patience and state.evaluations_since_best >= train.patience:
            context.event("note", message=f"stopping early: no better evaluation since step {state.best_step}")
            return True
        self._save_or_stop(step, (train.keep_best and state.best_step == step) or self._saver.is_due(step))
        return False

    def _save_or_stop(self, step: int, wants_save: bool = False) -> None:
        context = self._context
        wishes = context.all_gather((context.job.stop_file.exists(), self._growth, wants_save))
        stops, growths, saves = zip(*wishes, strict=True)
        growth = next((each for each in growths if each), None)
        if any(stops) or growth or any(saves):
            self._saver.save(step)
        if any(stops):
            raise StopTraining("stopped")
        if growth:
            context.event("refresh", step=step, cause=growth[0], message=growth[1])
            raise StopTraining("refresh")

    def _evaluate(self, step: int) -> None:
        context, state = self._context, self._saver.state
        context.heartbeat.beat(Phase.EVALUATING)
        figures = self._runner.evaluate(between_batches=lambda: self._save_or_stop(step))
        if not math.isfinite(loss := figures["loss"]):
            raise NonFiniteError(f"the held-out loss is {loss} at step {step}")
        context.event("eval", step=step, **figures)
        state.evaluated_step = step
        if step and (state.best_loss is None or loss < state.best_loss):
            state.best_step, state.best_loss, state.evaluations_since_best = step, loss, 0
        elif step:
            state.evaluations_since_best += 1
