"""Stops a run whose rewards give it nothing to learn from."""

import math

from ftlaunch.common.terminal import command_line
from ftlaunch.findings import warning
from ftlaunch.guards.learning import STEPS_WITHOUT_GRADIENT, LearningWatch
from ftlaunch.training.hooks import Divergence
from ftlaunch.training.recipe import Recipe, StepResult

STEPS_WITHOUT_ANY_SPREAD = 50
"""A sparse reward may pay nothing for a while, and a task that is mastered pays the same for ever."""


class RewardWatch(LearningWatch):
    """Watches a run that learns from rewards. Its loss says nothing: it is about 0 in every step."""

    @classmethod
    def applies_to(cls, recipe: Recipe) -> bool:
        return recipe.context.config.workload.has_episodes

    def after_step(self, step: int, result: StepResult) -> Divergence | None:
        figures = result.values.items()
        means = {name.removeprefix("rewards/"): value for name, value in figures if name.startswith("rewards/")}
        return self._without_scores(step, means) or self._without_spread(step, list(means), result)

    def _without_scores(self, step: int, means: dict[str, float]) -> Divergence | None:
        """Stops when every reward keeps returning None, and warns when one of several does."""
        before = self.state.unscored_steps
        unscored = {name: before.get(name, 0) + 1 if math.isnan(mean) else 0 for name, mean in means.items()}
        self.state.unscored_steps = unscored
        if min(unscored.values(), default=0) == STEPS_WITHOUT_GRADIENT:
            good_step = step - STEPS_WITHOUT_GRADIENT
            message = f"the reward {' and '.join(means)} has returned None for everything since step {good_step + 1}"
            resume = command_line("ftlaunch", "resume", self.context.run.path)
            return Divergence(good_step, message, f"mend the reward or the judge that it asks, then `{resume}`")
        for name, steps in unscored.items():
            if steps == 2 * STEPS_WITHOUT_GRADIENT:
                message = f"the reward {name} has returned None for everything in the last {steps} steps"
                self.context.warn(step, warning("reward", message, "check the judge it asks"))
        return None

    def _without_spread(self, step: int, names: list[str], result: StepResult) -> Divergence | None:
        """Stops when no step since the first has had a gradient."""
        state = self.state
        if state.idle_steps == step - 1:
            state.idle_steps = step if result.values.get("grad_norm") == 0 else 0
        if not state.idle_steps == step == STEPS_WITHOUT_ANY_SPREAD:
            return None
        message = f"none of {step} steps had a gradient: {' and '.join(names)} scored each group's completions alike"
        return Divergence(0, message, "add a reward that the model can partly earn, or start from an SFT run's model/")
