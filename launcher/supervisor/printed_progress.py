"""Records the steps that a command prints, for a loop that no trainer's callback reports from."""

from dataclasses import replace

from ftlaunch.config.schema import Config
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.findings import Finding
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor.loss_watch import LossWatch
from ftlaunch.supervisor.printed_steps import PrintedSteps, Step

MOST_STEPS_AT_ONCE = 100
"""Of a loop that prints faster than this for each look, an evenly spaced part is recorded."""
NAN_FIX = (
    "lower the learning rate, use bf16 or fp32, and delete the checkpoints that it has saved since; "
    "to go on all the same, add run.checks=warn"
)
PRINTED_NAN = "the command printed a loss that is no number"


class PrintedProgress:
    """Lasts through a launch's restarts."""

    def __init__(self, run: RunFolder, config: Config, *, is_recorded: bool) -> None:
        """Where not `is_recorded`, as on all nodes but the first, it only watches for NaN."""
        self._run = run
        self._config = config
        self._is_recorded = is_recorded
        self._losses = LossWatch()
        self._epoch_offsets: dict[int, int] = {}
        self._earlier_start: int | None = None
        self._highest_step = 0
        self._total_steps: int | None = None
        self._has_steps = False
        self._has_warned = False
        self._nan: Diagnosis | None = None
        self._position = 0
        """The step of the last loss or, where no steps are printed, the number of losses."""
        self.steps = PrintedSteps(config.run.progress, self._epoch_offsets)

    def begin_attempt(self) -> None:
        self._earlier_start = self.steps.first_step
        self._highest_step = max(self._highest_step, self.steps.step or 0)
        self._has_steps = False
        self.steps = PrintedSteps(self._config.run.progress, self._epoch_offsets)

    def has_progressed(self) -> bool:
        """Returns whether this attempt got further than the earlier ones, or took up its work later than the last."""
        start = self.steps.first_step
        began_later = start is not None and self._earlier_start is not None and start > self._earlier_start
        return began_later or (self.steps.step or 0) > self._highest_step

    def read(self, *, has_trainers: bool) -> None:
        """Where a command has trainers, their steps are the run's."""
        steps = self.steps.read()
        if has_trainers or not self._is_recorded or not steps:
            return
        if not self._has_steps:
            self._has_steps = True
            self._losses.go_back_to(self._position if steps[0].step is None else steps[0].step - 1)
        stride = -(-len(steps) // MOST_STEPS_AT_ONCE)
        for index, step in enumerate(steps):
            if step.starts_a_phase:
                self._losses = LossWatch()
            if index % stride == 0 or step is steps[-1]:
                self._record(step)
        if self.steps.total_steps != self._total_steps:
            self._total_steps = self.steps.total_steps
            self._run.write_command_record(replace(self._run.command_record(), total_steps=self._total_steps))

    def nan(self, *, has_ended: bool) -> Diagnosis | None:
        """Returns the failure, if the loss is NaN for good. Under `run.checks=warn` it is a warning."""
        if self._nan or not self.steps.is_nan_for_good(has_ended=has_ended):
            return self._nan
        message = f"{PRINTED_NAN}: {self.steps.nan_line}"
        if self._config.run.checks == "refuse":
            self._nan = Diagnosis("nonfinite", message, fix=NAN_FIX)
        elif self._is_recorded and not self._has_warned:
            self._has_warned = True
            self._run.log_event("warning", code="nonfinite", message=message)
        return self._nan

    def judge(self) -> None:
        """Warns if the losses show a model that ended worse than it began."""
        for finding in self._losses.verdict(self._position, loss_shows_result=False):
            self._warn(finding)

    def _record(self, step: Step) -> None:
        figures = {name: value for name, value in (("loss", step.loss), ("lr", step.lr)) if value is not None}
        if step.step:
            self._run.log_event("step", step=step.step, **figures, seconds=step.seconds)
        if step.loss is not None:
            self._position = self._position + 1 if step.step is None else step.step
            for finding in self._losses.add(self._position, step.loss):
                self._warn(finding)

    def _warn(self, finding: Finding) -> None:
        step = self._position
        self._run.log_event("warning", code=finding.code, message=finding.message, fix=finding.fix, step=step)
