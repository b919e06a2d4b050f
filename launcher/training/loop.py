"""The training loop: steps, and between them events, evaluations, checkpoints and stops."""

import math
import time
from collections.abc import Iterable
from dataclasses import asdict

from ftlaunch.common.serialization import from_json
from ftlaunch.data.batches import steps_per_generation
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.findings import Finding, refuse
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run import checkpoints
from ftlaunch.run.events import by_step
from ftlaunch.run.job import ExitReason
from ftlaunch.training.divergence import Divergence, LearningState, LearningWatch
from ftlaunch.training.gauges import Gauges
from ftlaunch.training.lr_cuts import Cut
from ftlaunch.training.replays import RecentSteps
from ftlaunch.training.saving import Saver
from ftlaunch.training.step_runner import StepRunner

MOST_LR_CUTS = 3


class StopTraining(Exception):
    """Ends the loop on every rank at once, with everything saved. It may come in the middle of an evaluation."""

    def __init__(self, reason: ExitReason) -> None:
        self.reason = reason


class TrainingLoop:
    def __init__(self, runner: StepRunner) -> None:
        self._runner, self._context = runner, runner.context
        self._gauges, self._saver = Gauges(self._context), Saver(runner)
        self._growth: tuple[str, str] | None = None
        self._watch = LearningWatch(runner, LearningState())

    def run(self) -> ExitReason:
        """Trains from the job's checkpoint. Once `finished`, the model holds the weights of the result."""
        context, step = self._context, self._context.job.from_step
        if step:
            self._restore(step)
        else:
            context.heartbeat.beat(Phase.EVALUATING)
            self._watch.before_training()
            if 0 in by_step(context.run.events(), "eval"):
                self._saver.state.evaluated_step = 0
        try:
            while not self._after(step):
                step += 1
                self._step(step)
        except StopTraining as stop:
            return stop.reason
        self._save(step)
        if context.config.train.keep_best:
            self._saver.restore_best()
        kept = self._saver.state.best_step if context.config.train.keep_best else None
        context.heartbeat.beat(Phase.EVALUATING)
        self._warn(step, self._watch.final_concerns(step, kept or step))
        return "finished"

    def _restore(self, step: int) -> None:
        context = self._context
        self._saver.restore(step)
        state, context.heartbeat.step = self._saver.state, step
        self._watch.state = from_json(LearningState, state.recent.get("learning", {}))
        self._runner.replays.recent = from_json(RecentSteps, state.recent.get("steps", {}))
        is_gone = state.best_step and not checkpoints.folder_of(context.run.checkpoints, state.best_step).exists()
        if context.config.train.keep_best and context.all_gather(is_gone)[0]:
            message = (
                f"step {state.best_step} had the best evaluation but has no checkpoint; keeping the best from here on"
            )
            context.event("note", message=message)
            state.best_step = state.best_loss = None

    def _save(self, step: int, in_background: bool = False) -> None:
        self._runner.check_weights()  # No checkpoint is written after a flipped bit.
        state = self._saver.state
        state.recent = {"learning": asdict(self._watch.state), "steps": asdict(self._runner.replays.recent)}
        state.sound_step = self._watch.state.sound_step(step)
        self._saver.save(step, in_background=in_background)

    def _step(self, step: int) -> None:
        began, lr = time.perf_counter(), self._runner.trainer.lr_scheduler.get_last_lr()[0]
        lr *= self._runner.lr_cuts.share_at(step)
        result = self._runner.step(step)
        self._growth = self._gauges.read() or self._growth
        figures = {name: value for name, value in result.values.items() if math.isfinite(value)}
        seconds, gib = round(time.perf_counter() - began, 5), round(self._gauges.gib, 3)
        self._context.event("step", step=step, **figures, tokens=result.tokens, seconds=seconds, lr=lr, memory_gib=gib)
        if divergence := self._watch.after_step(step, result.values):
            self._diverged(step, divergence)
        self._warn(step, self._watch.early_concerns(step))

    def _warn(self, step: int, findings: Iterable[Finding]) -> None:
        for each in findings:
            self._context.event("warning", code=each.code, message=each.message, fix=each.fix, step=step)

    def _diverged(self, step: int, found: Divergence) -> None:
        """Warns; or takes back the steps after the last sound one, and then stops or asks for a fresh worker."""
        context, cuts = self._context, self._runner.lr_cuts
        self._runner.check_weights()  # A flipped bit can ruin a model too.
        choice = context.config.recovery.on_divergence
        if choice == "warn":
            context.event("warning", code="diverged", message=found.message, fix=found.fix, step=step)
            return
        goes_on = choice == "lower_lr" and len(cuts.cuts) < MOST_LR_CUTS
        self._saver.wait()  # A checkpoint that is still being written is withdrawn too.
        if context.rank == 0:
            checkpoints.discard_after(context.run.checkpoints, found.sound_step)
        context.all_gather(None)
        if not (goes_on and found.safer_lr):
            raise refuse("diverged", found.message, found.fix)
        if context.rank == 0:
            cuts.add(Cut(found.sound_step, found.safer_lr / context.config.train.lr))
        remark = f"the learning rate is lowered to {found.safer_lr:g} after step {found.sound_step}"
        context.event("failure", cause="diverged", action="retry", message=found.message, step=step, remark=remark)
        context.event("note", code="lower_lr", message=f"{remark}, because the run diverged", step=found.sound_step)
        raise StopTraining("refresh")

    def _after(self, step: int) -> bool:
        """Evaluates and saves as is due, and says whether training is over. A restart does here what was not done."""
        context, state, train = self._context, self._saver.state, self._context.config.train
        is_last = step >= context.record.total_steps
        if step % steps_per_generation(context.config) and not is_last:
            return False  # The completions in use are not part of a checkpoint.
        is_periodic = bool(train.eval_every) and step % (train.eval_every or 1) < steps_per_generation(context.config)
        if is_last:
            self._save(step)  # An evaluation that fails must not cost the last steps.
        if len(context.eval_rows) and state.evaluated_step != step and (step == 0 or is_last or is_periodic):
            self._evaluate(step)
        if is_last:
            return True
        if train.patience and state.evaluations_since_best >= train.patience:
            message = f"stopping early: no better evaluation since step {state.best_step}"
            context.event("note", code="stopped_early", message=message)
            return True
        self._save_or_stop(step, (train.keep_best and state.best_step == step) or self._saver.is_due(step))
        return False

    def _save_or_stop(self, step: int, wants_save: bool = False) -> None:
        context = self._context
        wishes = context.all_gather((context.job.stop_file.exists(), self._growth, wants_save))
        stops, growths, saves = zip(*wishes, strict=True)
        growth = next((each for each in growths if each), None)
        if any(stops) or growth or any(saves):
            self._save(step, in_background=not (any(stops) or growth))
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
