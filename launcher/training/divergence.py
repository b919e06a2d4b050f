"""Watches the learning in a worker: proves a divergence on the model itself, and words what to do about it."""

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ftlaunch.common.terminal import command_line
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import rows_of_step
from ftlaunch.findings import Finding, warning
from ftlaunch.planning.rules import usual_lr
from ftlaunch.run import learning
from ftlaunch.run.history import history_of
from ftlaunch.run.learning import LossRange
from ftlaunch.training.step_runner import StepRunner

STEPS_TO_COMPARE = 8
STEPS_TO_SHOW_HARM = 2
ROWS_TO_COMPARE = 16
STEPS_WITHOUT_GRADIENT = 10
STEPS_WITHOUT_ANY_SPREAD = 50
"""A sparse reward may pay nothing for a while, and a task that is mastered pays the same for ever."""
FLAT_CHECK_STEP = 100
USUAL_LORA_SCALE = 2


@dataclass(frozen=True)
class Divergence:
    sound_step: int
    message: str
    fix: str
    safer_lr: float | None = None
    """None where the rate is not to blame."""


@dataclass
class LearningState:
    losses: LossRange = field(default_factory=LossRange)
    idle_steps: int = 0
    """In a row, that should have had a gradient and had none."""
    unscored_steps: dict[str, int] = field(default_factory=dict)
    """For each reward, the steps in a row in which it scored no completion."""
    original: dict[str, float] = field(default_factory=dict)
    """Without held-out rows, the original model's figures on the first training rows."""

    def sound_step(self, step: int) -> int | None:
        idle = max([self.idle_steps, min(self.unscored_steps.values(), default=0)])
        return step - idle if 0 < idle <= STEPS_WITHOUT_GRADIENT else self.losses.sound_step


class LearningWatch:
    def __init__(self, runner: StepRunner, state: LearningState) -> None:
        self._runner, self._context, self.state = runner, runner.context, state
        self._generates = self._context.config.task_spec.generates

    def after_step(self, step: int, values: Mapping[str, float]) -> Divergence | None:
        """Every rank gets the same answer."""
        if self._generates:
            return self._without_rewards(step, values)
        return self._without_gradient(step, values) or self._out_of_range(step, values["loss"])

    def before_training(self) -> None:
        """Without held-out rows, scores the original on a few training rows, so that the result can be compared."""
        if not len(self._context.eval_rows):
            self.state.original = self._on_first_rows()

    def early_concerns(self, step: int) -> Iterator[Finding]:
        """Warns during training of a loss that never moves."""
        if step == FLAT_CHECK_STEP and self.state.losses.first:
            first_step, before = self.state.losses.first[0]
            if learning.is_flat(before, self._runner.loss_now(first_step)):
                what = f"the loss on step {first_step}'s rows"
                yield learning.not_learning(what, before, step, self._context.config.train.lr)

    def final_concerns(self, step: int, kept: int) -> list[Finding]:
        """Warns of the result, which has the weights of step `kept`. The model must hold those."""
        context = self._context
        lr = context.config.train.lr
        harm = self._harm() if kept == step else None
        if len(context.eval_rows):
            evaluations = history_of(context.run).evaluations if context.rank == 0 else {}
            findings = list(learning.judge_evaluations(evaluations, kept, self.state.losses, lr))
        elif self.state.original:
            evaluations = {0: self.state.original, kept: self._on_first_rows()}
            findings = list(learning.judge_evaluations(evaluations, kept, LossRange(), lr, rows="training"))
        else:
            findings = []
        if harm and not any(finding.code == "worse_than_original" for finding in findings):
            findings.append(harm)
        return findings

    def _on_first_rows(self) -> dict[str, float]:
        examples = self._context.train_rows
        rows: list[int] = []
        step = 1
        while len(rows) < min(ROWS_TO_COMPARE, len(examples)):
            rows += rows_of_step(self._context.config, len(examples), step)
            step += 1
        return self._runner.evaluate_rows(examples, rows[:ROWS_TO_COMPARE], lambda: None)

    def _harm(self) -> Finding | None:
        """Tries the final weights on the rows where the loss was lowest. That shows a spike however short or late."""
        lowest = sorted(self.state.losses.best, key=lambda each: each[1])[:STEPS_TO_SHOW_HARM]
        if not lowest:
            return None
        then = learning.mean_of(lowest)
        now = statistics.fmean(self._runner.loss_now(step) for step, _ in lowest)
        config = self._context.config
        if now <= then + learning.harm_margin(then) * _allowance(len(lowest) * config.batch_size):
            return None
        steps = ", ".join(f"{step:,}" for step in sorted(step for step, _ in lowest))
        message = (
            f"training has harmed the model: on the rows of steps {steps}, the loss was {then:.3g} and is now {now:.3g}"
        )
        return warning("harmed", message, f"start a new run with train.lr={config.train.lr / 4:g}")

    def _out_of_range(self, step: int, loss: float) -> Divergence | None:
        losses = self.state.losses
        losses.add(step, loss)
        if not losses.has_left():
            return None
        # Harder rows raise the loss too. Only a worse model raises it on rows that it has already learned from.
        learned = losses.best[-STEPS_TO_COMPARE:]
        then, now = learning.mean_of(learned), statistics.fmean(self._runner.loss_now(each) for each, _ in learned)
        onset, sound_step, peak = losses.trouble[0][0], losses.sound_step or 0, max(loss for _, loss in losses.trouble)
        losses.widen()
        config = self._context.config
        if now <= then + learning.margin(then) * _allowance(len(learned) * config.batch_size):
            return None
        lr = config.train.lr * self._runner.lr_cuts.share_at(step)
        safer = float(f"{min(lr / 4, _usual_lr_at_scale(config)):.2g}")
        message = (
            f"the loss left its range in step {onset} and reached {peak:.3g}; on rows where it was {then:.3g} "
            f"it is now {now:.3g}. {_likely_cause(config, lr)}"
        )
        run = self._context.run.path
        again = [f"{run}/config.yaml", f"train.lr={safer:g}", f"run.dir={run}-lr{safer:g}"]
        again += ["checkpoint.mirror=null"] * bool(config.checkpoint.mirror)
        fix = (
            f"start again with `{command_line('ftlaunch', *again)}`, or go on from before it with "
            f"`{command_line('ftlaunch', 'resume', run, 'recovery.on_divergence=lower_lr')}`"
        )
        return Divergence(sound_step, message, fix, safer)

    def _without_gradient(self, step: int, values: Mapping[str, float]) -> Divergence | None:
        is_idle = values.get("grad_norm") == 0 and values["loss"] != 0  # A hinge loss of 0 has nothing left to teach.
        self.state.idle_steps = self.state.idle_steps + 1 if is_idle else 0
        if self.state.idle_steps != STEPS_WITHOUT_GRADIENT:
            return None
        sound_step = step - STEPS_WITHOUT_GRADIENT
        message = f"no weight has had a gradient since step {sound_step + 1}, though the loss is {values['loss']:.3g}"
        return Divergence(sound_step, message, "check that the recipe's loss depends on the weights that are trained")

    def _without_rewards(self, step: int, values: Mapping[str, float]) -> Divergence | None:
        state = self.state
        rewards = {name.partition("/")[2]: value for name, value in values.items() if name.startswith("rewards/")}
        state.unscored_steps = {
            name: state.unscored_steps.get(name, 0) + 1 if math.isnan(value) else 0 for name, value in rewards.items()
        }
        if min(state.unscored_steps.values(), default=0) == STEPS_WITHOUT_GRADIENT:
            sound_step = step - STEPS_WITHOUT_GRADIENT
            message = f"the reward {' and '.join(rewards)} has returned None for everything since step {sound_step + 1}"
            resume = command_line("ftlaunch", "resume", self._context.run.path)
            return Divergence(sound_step, message, f"mend the reward or the judge that it asks, then `{resume}`")
        for name in (name for name, steps in state.unscored_steps.items() if steps == 2 * STEPS_WITHOUT_GRADIENT):
            message = (
                f"the reward {name} has returned None for everything in the last {state.unscored_steps[name]} steps"
            )
            self._context.event("warning", code="reward", message=message, fix="check the judge it asks", step=step)
        if state.idle_steps == step - 1:
            state.idle_steps = step if values.get("grad_norm") == 0 else 0
        if state.idle_steps != step or step != STEPS_WITHOUT_ANY_SPREAD:
            return None
        message = f"none of {step} steps had a gradient: {' and '.join(rewards)} scored each group's completions alike"
        return Divergence(0, message, "add a reward that the model can partly earn, or start from an SFT run's model/")


def _allowance(rows: int) -> float:
    """Widens a margin for a mere handful of rows, on which a healthy model's loss swings too."""
    return 1 + 4 / rows


def _usual_lr_at_scale(config: Config) -> float:
    lora = config.lora
    scale = lora.alpha / (math.sqrt(lora.r) if lora.use_rslora else lora.r)
    return usual_lr(config) * (USUAL_LORA_SCALE / scale if lora.enabled else 1)


def _likely_cause(config: Config, lr: float) -> str:
    if (times := lr / _usual_lr_at_scale(config)) < 2:
        return f"The learning rate ({lr:g}) is not unusual, but a lower one, or a larger batch, is steadier"
    scale = f" with lora.alpha={config.lora.alpha:g}" if config.lora.enabled else ""
    return f"The likely cause is the learning rate: {lr:g}{scale} is {times:,.0f} times the usual"
