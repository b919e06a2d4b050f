"""The training loop: steps, and between them events, evaluations, checkpoints and stops."""

import math
import time

from ftlaunch.data.batches import steps_between_evaluations
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.findings import Refusal, refuse, warning
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run import checkpoints
from ftlaunch.run.history import history_of
from ftlaunch.run.job import ExitReason
from ftlaunch.training.hooks import Divergence, Refresh
from ftlaunch.training.lr_cuts import Cut
from ftlaunch.training.recipe import StepAbandoned
from ftlaunch.training.saving import Saver
from ftlaunch.training.step_runner import StepRunner

MOST_LR_CUTS = 3


class StopTraining(Exception):
    """Ends the loop on every rank at once, with everything saved. It may come in the middle of an evaluation."""

    def __init__(self, reason: ExitReason) -> None:
        self.reason = reason


class TrainingLoop:
    """Takes a run from its last checkpoint to its end."""

    def __init__(self, runner: StepRunner) -> None:
        self._runner = runner
        self._context = runner.context
        self._hooks = runner.hooks
        self._saver = Saver(runner)
        self._refresh: Refresh | None = None

    def run(self) -> ExitReason:
        """Trains from the job's checkpoint. Once `finished`, the model holds the weights of the result."""
        step = self._context.job.from_step
        if step:
            self._restore(step)
        else:
            self._begin()
        try:
            while not self._between_steps(step):
                step += 1
                self._step(step)
        except StopTraining as stop:
            return stop.reason
        except StepAbandoned as abandoned:
            if step > 1:
                self._save(step - 1)
            if abandoned.findings:
                raise Refusal(*abandoned.findings) from None
            return "stopped"
        self._finish(step)
        return "finished"

    def _begin(self) -> None:
        self._context.heartbeat.beat(Phase.EVALUATING)
        for hook in self._hooks:
            hook.before_training()
        if 0 in history_of(self._context.run).evaluations:  # An earlier attempt got that far.
            self._saver.state.evaluated_step = 0

    def _restore(self, step: int) -> None:
        context = self._context
        context.heartbeat.step = step
        self._saver.restore(step)
        state = self._saver.state
        self._runner.recipe.load_state_dict(state.recent.get("recipe", {}))
        for hook in self._hooks:
            if hook.state_name:
                hook.load_state_dict(state.recent.get(hook.state_name, {}))
        is_gone = state.best_step and not checkpoints.folder_of(context.run.checkpoints, state.best_step).exists()
        if context.config.train.keep_best and context.all_gather(is_gone)[0]:
            lost = f"step {state.best_step} had the best evaluation but has no checkpoint"
            context.event("note", message=f"{lost}; keeping the best from here on")
            state.best_step = None
            state.best_loss = None

    def _finish(self, step: int) -> None:
        """Saves the last step, and leaves the weights of the result in the model."""
        self._save(step)
        kept_step = step
        if self._context.config.train.keep_best:
            self._saver.restore_best()
            kept_step = self._saver.state.best_step or step
        self._context.heartbeat.beat(Phase.EVALUATING)
        for hook in self._hooks:
            hook.after_training(step, kept_step)

    def _step(self, step: int) -> None:
        """Takes a step, records it, and acts on the guards' verdicts."""
        began = time.perf_counter()
        lr = self._runner.trainer.lr_scheduler.get_last_lr()[0] * self._runner.lr_cuts.share_at(step)
        result = self._runner.step(step)
        figures = {name: value for name, value in result.values.items() if math.isfinite(value)}
        for hook in self._hooks:
            figures |= hook.step_figures()
        seconds = round(time.perf_counter() - began, 5)
        self._context.event("step", step=step, **figures, tokens=result.tokens, seconds=seconds, lr=lr)

        for hook in self._hooks:
            verdict = hook.after_step(step, result)
            if isinstance(verdict, Divergence):
                self._on_divergence(step, verdict)
            elif isinstance(verdict, Refresh):
                self._refresh = verdict

    def _on_divergence(self, step: int, divergence: Divergence) -> None:
        """Warns; or takes back the steps after the last good one, and then stops or asks for a fresh worker."""
        context = self._context
        self._runner.check_weights()  # A flipped bit can ruin a model too.
        choice = context.config.recovery.on_divergence
        if choice == "warn":
            context.warn(step, warning("diverged", divergence.message, divergence.fix))
            return

        good_step = divergence.last_good_step
        self._saver.wait()  # A checkpoint that is still being written is withdrawn too.
        if context.rank == 0:
            checkpoints.discard_after(context.run.checkpoints, good_step)
        context.all_gather(None)
        lr_cuts = self._runner.lr_cuts
        if choice != "lower_lr" or len(lr_cuts.cuts) >= MOST_LR_CUTS or not divergence.safer_lr:
            raise refuse("diverged", divergence.message, divergence.fix)

        if context.rank == 0:
            lr_cuts.add(Cut(good_step, divergence.safer_lr / context.lr))
        remark = f"the learning rate is lowered to {divergence.safer_lr:g} after step {good_step}"
        context.event("failure", cause="diverged", action="retry", message=divergence.message, step=step, remark=remark)
        context.event("note", code="lower_lr", message=f"{remark}, because the run diverged", step=good_step)
        raise StopTraining("refresh")

    def _between_steps(self, step: int) -> bool:
        """Evaluates and saves as is due after `step`, and says whether training is over.

        A restart begins here, and so does what its last attempt left undone.
        """
        context = self._context
        train = context.config.train
        state = self._saver.state
        steps_per_batch = context.config.workload.steps_per_batch
        is_last = step >= context.record.total_steps
        if step % steps_per_batch and not is_last:
            return False  # A checkpoint or an evaluation waits until the batch has been used up.
        if is_last:
            self._save(step)  # An evaluation that fails must not cost the last steps.

        every = steps_between_evaluations(context.config, len(context.train_rows), context.record.total_steps)
        is_periodic = every is not None and step % every < steps_per_batch
        is_due = step == 0 or is_last or is_periodic
        if is_due and len(context.eval_rows) and state.evaluated_step != step:
            if step and context.config.workload.has_episodes:
                self._save(step)  # A reward may fail for good in the evaluation.
            self._evaluate(step)
        if is_last:
            return True
        if train.patience and state.evaluations_since_best >= train.patience:
            message = f"stopping early: no better evaluation since step {state.best_step}"
            context.event("note", code="stopped_early", message=message)
            return True

        is_best = train.keep_best and state.best_step == step
        self._save_or_stop(step, wants_save=is_best or self._saver.is_due(step))
        return False

    def _save_or_stop(self, step: int, wants_save: bool = False) -> None:
        """Does what any rank wants: saves, stops on request, or asks for fresh workers."""
        context = self._context
        wishes = context.all_gather((context.job.stop_file.exists(), self._refresh, wants_save))
        stops, refreshes, saves = zip(*wishes, strict=True)
        refresh = next(filter(None, refreshes), None)
        is_ending = any(stops) or refresh is not None
        if is_ending or any(saves):
            self._save(step, in_background=not is_ending)
        if any(stops):
            raise StopTraining("stopped")
        if refresh:
            context.event("refresh", step=step, cause=refresh.cause, message=refresh.message)
            raise StopTraining("refresh")

    def _save(self, step: int, in_background: bool = False) -> None:
        self._runner.check_weights()  # No checkpoint is written after a flipped bit.
        state = self._saver.state
        state.recent = {hook.state_name: hook.state_dict() for hook in self._hooks if hook.state_name}
        state.recent["recipe"] = self._runner.recipe.state_dict()
        good_steps = [hook.last_good_step(step) for hook in self._hooks]
        state.sound_step = min((each for each in good_steps if each is not None), default=None)
        self._saver.save(step, in_background=in_background)

    def _evaluate(self, step: int) -> None:
        """Scores the held-out rows, and notes whether this step is the best so far."""
        context = self._context
        state = self._saver.state
        context.heartbeat.beat(Phase.EVALUATING)
        rows = range(len(context.eval_rows))
        figures = self._runner.evaluate_rows(context.eval_rows, rows, lambda: self._save_or_stop(step))
        loss = figures["loss"]
        if not math.isfinite(loss):
            raise NonFiniteError(f"the held-out loss is {loss} at step {step}")
        context.event("eval", step=step, **figures)
        state.evaluated_step = step
        if step == 0:
            return
        if state.best_loss is None or loss < state.best_loss:
            state.best_step = step
            state.best_loss = loss
            state.evaluations_since_best = 0
        else:
            state.evaluations_since_best += 1
