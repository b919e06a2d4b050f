"""What the guards of losses and of rewards share: their stored state, and their verdict on the result."""

from dataclasses import asdict, dataclass, field
from typing import Any

from ftlaunch.common.serialization import from_json
from ftlaunch.findings import Finding
from ftlaunch.run.history import history_of
from ftlaunch.run.learning import LossRange, judge_evaluations
from ftlaunch.training.hooks import Runner, StepHook

ROWS_TO_COMPARE = 16
STEPS_WITHOUT_GRADIENT = 10


@dataclass
class LearningState:
    losses: LossRange = field(default_factory=LossRange)
    idle_steps: int = 0
    """In a row, that should have had a gradient and had none."""
    unscored_steps: dict[str, int] = field(default_factory=dict)
    """For each reward, the steps in a row in which it scored no completion."""
    original: dict[str, float] = field(default_factory=dict)
    """Without held-out rows, the original model's figures on the first training rows."""


class LearningWatch(StepHook):
    """Warns of a result that has learned nothing, overfits, or is worse than the original."""

    state_name = "learning"

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self.state = LearningState()

    def before_training(self) -> None:
        """Without held-out rows, scores the original on a few training rows, so that the result can be compared."""
        if not len(self.context.eval_rows):
            self.state.original = self._on_first_rows()

    def last_good_step(self, step: int) -> int | None:
        idle = max(self.state.idle_steps, min(self.state.unscored_steps.values(), default=0))
        return step - idle if 0 < idle <= STEPS_WITHOUT_GRADIENT else self.state.losses.sound_step

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.state = from_json(LearningState, state)

    def after_training(self, step: int, kept_step: int) -> None:
        for finding in self.judge_result(step, kept_step):
            self.context.warn(step, finding)

    def judge_result(self, step: int, kept_step: int) -> list[Finding]:
        """Holds the result against the original weights, and against the run's best."""
        context = self.context
        lr = context.lr
        if len(context.eval_rows):
            evaluations = history_of(context.run).evaluations if context.rank == 0 else {}
            return list(judge_evaluations(evaluations, kept_step, self.state.losses, lr))
        if self.state.original:
            evaluations = {0: self.state.original, kept_step: self._on_first_rows()}
            return list(judge_evaluations(evaluations, kept_step, LossRange(), lr, rows="training"))
        return []

    def _on_first_rows(self) -> dict[str, float]:
        """Returns the present weights' figures on the rows of the first steps."""
        examples = self.context.train_rows
        rows: list[int] = []
        step = 1
        while len(rows) < min(ROWS_TO_COMPARE, len(examples)):
            rows += self.context.rows_of_step(step)
            step += 1
        return self.runner.evaluate_rows(examples, rows[:ROWS_TO_COMPARE])
