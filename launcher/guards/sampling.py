"""Warns of RL that learns nothing, or not what was meant."""

import math
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from ftlaunch.common.serialization import from_json
from ftlaunch.findings import Finding, warning
from ftlaunch.rl.scoring import reward_names
from ftlaunch.training.hooks import Runner, StepHook
from ftlaunch.training.recipe import Recipe, StepResult

STEPS_TO_LAST = 3
WINDOW = 10
COLLAPSED = 0.1
"""Of the entropy of the first steps."""
CLEAR_CHANGE = 0.5
"""Of a reward's standard deviation over the episodes of the first steps."""
NO_SPREAD = warning(
    "no_reward_spread",
    "within each group, every completion gets the same reward, so nothing is learned",
    "add a reward that the model can already partly earn, or start from an SFT run's model/",
)
ALL_CUT_OFF = warning(
    "completions_cut_off", "every completion is cut off before it ends", "raise grpo.max_completion_length"
)


@dataclass
class Seen:
    first: list[dict[str, float]] = field(default_factory=list)
    """The figures of the first steps, and `recent` those of the last."""
    recent: list[dict[str, float]] = field(default_factory=list)
    said: list[str] = field(default_factory=list)


class SamplingWatch(StepHook):
    """Gives each of its warnings once."""

    state_name = "sampling"

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._seen = Seen()

    @classmethod
    def applies_to(cls, recipe: Recipe) -> bool:
        return recipe.context.config.workload.has_episodes

    def after_step(self, step: int, result: StepResult) -> None:
        seen = self._seen
        figures = {name: value for name, value in result.values.items() if math.isfinite(value)}
        seen.first = [*seen.first, figures][:WINDOW]
        seen.recent = [*seen.recent, figures][-WINDOW:]
        total = self.context.record.total_steps
        found = self._lasting(min(STEPS_TO_LAST, total))
        if len(seen.recent) >= max(STEPS_TO_LAST, min(WINDOW, total)):
            found |= self._constant_rewards()
        if step >= 2 * WINDOW:
            found |= self._collapse() | self._lopsided_gains()
        for key, finding in found.items():
            if key not in seen.said:
                seen.said.append(key)
                self.context.warn(step, finding)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._seen)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = from_json(Seen, state)

    def _lasting(self, steps: int) -> dict[str, Finding]:
        last = self._seen.recent[-steps:]
        holds = {
            NO_SPREAD: all(each.get("flat_groups") == 1 and not each.get("resampled") for each in last),
            ALL_CUT_OFF: all(each.get("cut_off") == 1 for each in last),
        }
        return {finding.code: finding for finding, is_so in holds.items() if is_so and len(last) == steps}

    def _constant_rewards(self) -> dict[str, Finding]:
        """Finds the rewards that have given every completion the same since the run began."""
        found = {}
        steps = self._seen.first + self._seen.recent
        for name in reward_names(self.context.config.grpo.rewards):
            if not any(f"rewards/{name}" in each for each in steps):
                message = f"the reward {name} has returned None for every completion, so it teaches nothing"
                found[f"constant/{name}"] = warning("constant_reward", message, "check which rows it applies to")
        for name in self._reward_names():
            means = {each.get(f"rewards/{name}") for each in steps}
            if len(means) == 1 and not any(each.get(f"reward_stds/{name}") for each in steps):
                message = f"the reward {name} has given every completion {means.pop():g}, so it teaches nothing"
                fix = "read some completions in the report: the model may never earn it, or it may misread them"
                found[f"constant/{name}"] = warning("constant_reward", message, fix)
        return found

    def _collapse(self) -> dict[str, Finding]:
        before, now = self._then_and_now("entropy")
        if not now < COLLAPSED * before:
            return {}
        message = f"the entropy has fallen from {before:.3f} to {now:.3f}, so the model hardly tries anything new"
        fix = "unless the task is mastered: lower train.lr, or set trainer_args.entropy_coef or trainer_args.beta"
        return {"entropy": warning("entropy_collapse", message, fix)}

    def _lopsided_gains(self) -> dict[str, Finding]:
        """Finds the rewards that fall, or stay at nothing, while the total clearly rises."""
        total_before, total = self._then_and_now("reward")
        if not total - total_before > CLEAR_CHANGE * self._then_and_now("reward_std")[0]:
            return {}
        settings = self.context.config.grpo
        weights = dict(zip(reward_names(settings.rewards), settings.reward_weights, strict=False))
        found = {}
        for name in self._reward_names():
            before, now = self._then_and_now(f"rewards/{name}")
            weight = weights.get(name, 1.0)
            has_fallen = (
                math.copysign(1, weight) * (before - now) > CLEAR_CHANGE * self._then_and_now(f"reward_stds/{name}")[0]
            )
            if weight and (has_fallen or (weight > 0 and before == now == 0)):
                message = (
                    f"the total reward has risen from {total_before:.3f} to {total:.3f}, "
                    f"while {name} went from {before:.3f} to {now:.3f}"
                )
                fix = "read the best episode in the report: the model may be exploiting another reward"
                found[f"lopsided/{name}"] = warning("reward_hacking", message, fix)
        return found

    def _reward_names(self) -> list[str]:
        return [name.removeprefix("rewards/") for name in self._seen.recent[-1] if name.startswith("rewards/")]

    def _then_and_now(self, name: str) -> tuple[float, float]:
        """Returns a figure's mean over the first steps, and over the last."""
        before, now = (
            [each[name] for each in steps if name in each] for steps in (self._seen.first, self._seen.recent)
        )
        return fmean(before or [math.nan]), fmean(now or [math.nan])
