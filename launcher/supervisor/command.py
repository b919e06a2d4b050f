"""Supervises someone's own command. The callback in `attach/` reports from inside it, if it uses a `Trainer`."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ftlaunch import attach
from ftlaunch.cluster.group import Group
from ftlaunch.common.terminal import duration
from ftlaunch.config.schema import Config
from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import Diagnosis, diagnose_exception
from ftlaunch.processes.children import Children
from ftlaunch.processes.keeper import KEEP
from ftlaunch.run import checkpoints
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor.attempt import Ending
from ftlaunch.supervisor.command_attempt import CommandAttempt
from ftlaunch.supervisor.loop import Supervisor
from ftlaunch.supervisor.policy import Decision, Failure, Remedies, choose
from ftlaunch.supervisor.script_messages import ScriptMessages, leave_orders

LITTLE_WORK_SECONDS = 60
ASK_TO_RESTART = "if it resumes by itself, or may start over, add recovery.restart_command=true"
# The causes' own fixes name settings of our recipes.
FIXES = {
    "out_of_memory": "use shorter rows, gradient checkpointing, a quantized model or more GPUs",
    "host_out_of_memory": "ask for more memory, or use fewer data loader workers",
    "nonfinite": "lower the learning rate, and use bf16 or fp32",
    "precision": "bf16 needs compute capability 8.0; under fp16, keep the trainable weights in fp32",
    "nondeterministic": "switch off full_determinism, or avoid that operator",
    "unknown": "read the command's last output, above or in the log",
}


@dataclass(frozen=True)
class Command:
    words: list[str]
    environment: dict[str, str]
    """What the hardware's checks have added."""


class CommandSupervisor(Supervisor[int]):
    """Its plan is the largest micro-batch that a Trainer may use, or 0 for the script's own."""

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        command: Command,
        children: Children,
        group: Group,
        on_event: Callable[[Event], None],
    ) -> None:
        super().__init__(run, run.command_record().micro_batch_size, children, group, on_event)
        self._config, self._command = config, command
        self._losses: dict[int, float] = {}
        self._seconds = 0.0
        self.was_refused = False

    def _run_attempt(self, launch_blocking: bool) -> list[Ending]:
        self._set_aside_damaged()
        self._attempt += 1
        from_step, began = checkpoints.last_step(self.run.checkpoints), time.monotonic()
        link = leave_orders(self.run, self._config, self.children.scratch, from_step, self.plan)
        paths = [str(Path(attach.__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
        own = {"FTLAUNCH_ATTACH": str(link), "PYTHONPATH": os.pathsep.join(paths)}
        own |= {"CUDA_LAUNCH_BLOCKING": "1"} if launch_blocking else {}
        environment = {"PYTHONUNBUFFERED": "1", **os.environ, **self._command.environment, **own}
        self.run.logs.mkdir(exist_ok=True)
        log = self.run.logs / f"attempt-{self._attempt}.log"
        folder = Path(self.run.command_record().working_directory)
        keeper = self.children.start(KEEP(self._command.words, folder, environment), log=log)
        self._log("attempt", attempt=self._attempt, pids=[keeper.pid], from_step=from_step)
        limit = self._config.recovery.hang_seconds
        attempt = CommandAttempt(keeper, link, None if limit == "auto" else limit)
        script = ScriptMessages(self.run, self._config, link, from_step, self._losses)

        def tick() -> bool:
            script.read()
            self._read_events()
            return script.has_stopped or bool(script.refusal)

        try:
            found = attempt.watch(self._stop, tick)
            tick()
        except OSError as problem:  # while recording an event or sealing a checkpoint
            found = diagnose_exception(problem)
        self._seconds, self.was_refused = time.monotonic() - began, bool(script.refusal)
        if script.has_stopped:
            return [Ending(["refresh" if script.is_leaking and not self._stop.asked else "stopped"])]
        if not (found := script.refusal or found):
            # A command that exits in good order on a stop signal has not finished for that.
            is_cut_short = self._stop.asked and (self._stop.at_once or not script.has_trained)
            return [Ending(["stopped" if is_cut_short else "finished"])]
        return [Ending([], [self._failure(found, attempt.step, script, log)], self._stop.asked)]

    def _failure(self, found: Diagnosis, step: int, script: ScriptMessages, log: Path) -> Failure:
        if found.evidence.startswith("ModuleNotFoundError"):
            found = replace(found, fix="install that package for the Python that the command runs")
        return Failure(
            **vars(replace(found, fix=found.fix or FIXES.get(found.cause, ""))),
            time=time.time(),
            step=step,
            micro_batch_size=script.micro_batch_size,
            log=str(log),
            is_final=bool(script.refusal),
        )

    def _decide(self, failure: Failure, earlier: Sequence[Failure]) -> Decision[int]:
        half = failure.micro_batch_size // 2
        remedies = Remedies(
            plan=self.plan,
            max_restarts=self._config.recovery.max_restarts,
            smaller=lambda: (half, f"micro-batches of at most {half}, at the same global batch") if half else None,
            wider=lambda: None,
            why_nonfinite=lambda: ("it came back, so the learning rate or these steps' rows are likely", failure.fix),
        )
        decision = choose(remedies, failure, earlier)
        if decision.action == "stop" or self.run.command_record().can_resume or self._config.recovery.restart_command:
            return decision
        if failure.cause == "unknown" and self._seconds < LITTLE_WORK_SECONDS:  # A slip in the script, most likely.
            return Decision(action="stop", plan=self.plan, fix=failure.fix)
        remark = f"the command is not known to resume, so a restart might lose {duration(self._seconds)} of work"
        fix = f"{failure.fix or CAUSES[failure.cause].fix}; {ASK_TO_RESTART}"
        return Decision(action="stop", plan=self.plan, remark=remark, fix=fix)

    def _adopt(self, plan: int) -> None:
        if plan != self.plan:
            self._losses.clear()  # They were computed in other micro-batches.
            self.run.write_command_record(replace(self.run.command_record(), micro_batch_size=plan))
        self.plan = plan

    def _last_step(self, status: str) -> int:
        return checkpoints.last_step(self.run.checkpoints) if status == "stopped" else self._history.step
