"""Watches the loss: proves a divergence on the model itself, and words what to do about it."""

import math
import statistics

from ftlaunch.common.terminal import command_line
from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding, warning
from ftlaunch.guards.learning import STEPS_WITHOUT_GRADIENT, LearningWatch
from ftlaunch.guards.rewards import RewardWatch
from ftlaunch.planning.rules import usual_lr
from ftlaunch.run import learning
from ftlaunch.run.learning import Losses
from ftlaunch.training.hooks import Divergence
from ftlaunch.training.recipe import Recipe, StepResult

STEPS_TO_COMPARE = 8
STEPS_TO_SHOW_HARM = 2
FLAT_CHECK_STEP = 100
USUAL_LORA_SCALE = 2


class LossWatch(LearningWatch):
    """Watches a run that learns from labels. Every rank sees the same losses, and so reaches the same verdict."""

    @classmethod
    def applies_to(cls, recipe: Recipe) -> bool:
        return not RewardWatch.applies_to(recipe)

    def after_step(self, step: int, result: StepResult) -> Divergence | None:
        divergence = self._without_gradient(step, result) or self._out_of_range(step, result.values["loss"])
        if step == FLAT_CHECK_STEP and not divergence:
            self._warn_if_flat(step)
        return divergence

    def judge_result(self, step: int, kept_step: int) -> list[Finding]:
        findings = super().judge_result(step, kept_step)
        harm = self._harm() if kept_step == step else None
        if harm and not any(finding.code == "worse_than_original" for finding in findings):
            findings.append(harm)
        return findings

    def _loss_now(self, steps: Losses) -> float:
        """Returns the mean loss that the present weights have on the rows of these earlier steps."""
        examples = self.context.train_rows
        batches = [self.context.rows_of_step(step) for step, _ in steps]
        return statistics.fmean(self.runner.evaluate_rows(examples, rows)["loss"] for rows in batches)

    def _warn_if_flat(self, step: int) -> None:
        """Warns, early in a run, if the loss on the first step's rows has not moved."""
        first = self.state.losses.first[:1]
        for first_step, before in first:
            if learning.is_flat(before, self._loss_now(first)):
                what = f"the loss on step {first_step}'s rows"
                self.context.warn(step, learning.not_learning(what, before, step, self.context.lr))

    def _harm(self) -> Finding | None:
        """Tries the final weights on the rows where the loss was lowest. That shows a spike however short or late."""
        lowest = sorted(self.state.losses.best, key=lambda each: each[1])[:STEPS_TO_SHOW_HARM]
        if not lowest:
            return None
        config = self.context.config
        then = learning.mean_of(lowest)
        now = self._loss_now(lowest)
        if now <= then + learning.harm_margin(then) * _allowance(len(lowest) * config.batch_size):
            return None
        steps = ", ".join(f"{step:,}" for step in sorted(step for step, _ in lowest))
        change = f"on the rows of steps {steps}, the loss was {then:.3g} and is now {now:.3g}"
        fix = f"start a new run with train.lr={self.context.lr / 4:g}"
        return warning("harmed", f"training has harmed the model: {change}", fix)

    def _out_of_range(self, step: int, loss: float) -> Divergence | None:
        """Checks for divergence once the loss has left its normal range.

        Harder rows raise the loss too. Only a worse model raises it on rows that it has already learned from.
        """
        config = self.context.config
        losses = self.state.losses
        losses.add(step, loss)
        if not losses.has_left():
            return None
        learned = losses.best[-STEPS_TO_COMPARE:]
        then = learning.mean_of(learned)
        now = self._loss_now(learned)
        onset = losses.trouble[0][0]
        peak = max(loss for _, loss in losses.trouble)
        good_step = losses.sound_step or 0
        losses.widen()
        if now <= then + learning.margin(then) * _allowance(len(learned) * config.batch_size):
            return None

        lr = self.context.lr * self.runner.lr_cuts.share_at(step)
        safer_lr = float(f"{min(lr / 4, _usual_lr_at_scale(config)):.2g}")
        message = (
            f"the loss left its range in step {onset} and reached {peak:.3g}; on rows where it was {then:.3g} "
            f"it is now {now:.3g}. {_likely_cause(config, lr)}"
        )
        return Divergence(good_step, message, self._ways_on(safer_lr), safer_lr)

    def _ways_on(self, safer_lr: float) -> str:
        """Words the two commands that go on with a lower rate."""
        run = self.context.run.path
        again = [f"{run}/config.yaml", f"train.lr={safer_lr:g}", f"run.dir={run}-lr{safer_lr:g}"]
        if self.context.config.checkpoint.mirror:
            again.append("checkpoint.mirror=null")
        return (
            f"start again with `{command_line('ftlaunch', *again)}`, or go on from before it with "
            f"`{command_line('ftlaunch', 'resume', run, 'recovery.on_divergence=lower_lr')}`"
        )

    def _without_gradient(self, step: int, result: StepResult) -> Divergence | None:
        """Stops when there is a loss but no gradient, step after step. A hinge loss of 0 has nothing left to teach."""
        loss = result.values["loss"]
        is_idle = result.values.get("grad_norm") == 0 and loss != 0
        self.state.idle_steps = self.state.idle_steps + 1 if is_idle else 0
        if self.state.idle_steps != STEPS_WITHOUT_GRADIENT:
            return None
        good_step = step - STEPS_WITHOUT_GRADIENT
        message = f"no weight has had a gradient since step {good_step + 1}, though the loss is {loss:.3g}"
        return Divergence(good_step, message, "check that the recipe's loss depends on the weights that are trained")


def _allowance(rows: int) -> float:
    """Widens a margin for a mere handful of rows, on which a healthy model's loss swings too."""
    return 1 + 4 / rows


def _usual_lr_at_scale(config: Config) -> float:
    """Returns the usual learning rate, lowered where the adapter's scale multiplies its effect."""
    lora = config.lora
    if not lora.enabled:
        return usual_lr(config)
    scale = lora.alpha / (math.sqrt(lora.r) if lora.use_rslora else lora.r)
    return usual_lr(config) * (USUAL_LORA_SCALE / scale)


def _likely_cause(config: Config, lr: float) -> str:
    if (times := lr / _usual_lr_at_scale(config)) < 2:
        return f"The learning rate ({lr:g}) is not unusual, but a lower one, or a larger batch, is steadier"
    scale = f" with lora.alpha={config.lora.alpha:g}" if config.lora.enabled else ""
    return f"The likely cause is the learning rate: {lr:g}{scale} is {times:,.0f} times the usual"
