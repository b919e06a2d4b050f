"""Supervises someone's own command. `attach/` reports from inside its trainers; of any other loop, its output does."""

import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ftlaunch.cluster.group import Group
from ftlaunch.common.system import free_port
from ftlaunch.common.terminal import duration
from ftlaunch.config.schema import Config
from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import Diagnosis, diagnose_exception
from ftlaunch.processes.children import Children
from ftlaunch.run.command_files import INPUTS, fingerprints, is_own_code, named_files
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder
from ftlaunch.supervisor.attempt import Ending
from ftlaunch.supervisor.command_attempt import CommandAttempt, Verdict
from ftlaunch.supervisor.command_start import Command, Start, keeper_call
from ftlaunch.supervisor.loop import Supervisor
from ftlaunch.supervisor.loss_watch import LossWatch
from ftlaunch.supervisor.policy import Decision, Failure, Remedies, choose
from ftlaunch.supervisor.printed_progress import NAN_FIX, PRINTED_NAN, PrintedProgress
from ftlaunch.supervisor.script_messages import ScriptMessages, leave_orders
from ftlaunch.supervisor.trainings import Reach, Trainings

LITTLE_WORK_SECONDS = 60
SURE_PROGRESS_SECONDS = 1800
MOST_DOUBTFUL_ATTEMPTS = 20
"""Without steps, an attempt of a few minutes may be progress, or a slow start that always ends in the same error."""
SHARED_LINKS = ".links"
ASK_TO_RESTART = "if it resumes by itself, or may start over, add recovery.restart_command=true"
# The causes' own fixes name settings of our recipes.
FIXES = {
    "out_of_memory": "use a smaller batch, shorter rows, gradient checkpointing, a quantized model or more GPUs",
    "host_out_of_memory": "ask for more memory, or use fewer data loader workers",
    "nonfinite": "lower the learning rate, and use bf16 or fp32",
    "precision": "bf16 needs compute capability 8.0; under fp16, keep the trainable weights in fp32",
    "nondeterministic": "switch off full_determinism, or avoid that operator",
    "unknown": "read the command's last output, above or in the log",
}


class CommandSupervisor(Supervisor[int]):
    """Its plan is a new limit for the micro-batch of the training that failed, or 0 for none."""

    def __init__(
        self,
        run: RunFolder,
        config: Config,
        command: Command,
        children: Children,
        group: Group,
        on_event: Callable[[Event], None],
    ) -> None:
        super().__init__(run, 0, children, group, on_event)
        self._config = config
        self._command = command
        self._losses: defaultdict[int, LossWatch] = defaultdict(LossWatch)
        self._printed = PrintedProgress(run, config, is_recorded=group.is_leader)
        self._script: ScriptMessages | None = None
        """On the leader, once it has started an attempt."""
        self._reach = Reach()
        self._can_resume = False
        self._seconds = 0.0
        self._doubtful_attempts = 0
        self.refusal: Diagnosis | None = None
        self.has_restarted = False

    def _run_attempt(self, launch_blocking: bool) -> list[Ending]:
        start = self.group.run_on_leader(Start, self._next_start)
        self._attempt = start.attempt
        self.group.begin_round(start.attempt)
        began = time.time()
        attempt = self._start_command(start, launch_blocking)
        try:
            found = attempt.watch(self.group, self._stop, self._tick)
        except OSError as problem:  # while recording an event or sealing a checkpoint
            self.group.raise_alarm()
            found = diagnose_exception(problem)
        self.group.all_gather(bool, True)  # The first rank may be on any node, so all must have ended.
        try:
            self._tick()
            ending = self._ending(attempt, found)
            self._record_files(began)
        except OSError as problem:
            ending = Ending([], [self._failure(found or diagnose_exception(problem), attempt)], self._stop.asked)
        self._seconds = time.time() - began
        if self.group.is_leader:
            shutil.rmtree(self.run.path / SHARED_LINKS, ignore_errors=True)
        self.refusal = self.group.all_gather(list[Diagnosis | None], [self.refusal])[0][0]
        endings = self._at_the_leaders_step(self.group.all_gather(Ending, ending))
        if all(each.exit_reasons == ["finished"] for each in endings):
            return endings
        return [each for each in endings if each.exit_reasons != ["finished"]]

    def _at_the_leaders_step(self, endings: list[Ending]) -> list[Ending]:
        """Gives the failures of all nodes the run's step, which only the leader knows."""
        step = self.group.all_gather(list[int | None], [self._step()])[0][0]
        at_that_step = partial(replace, step=step or 0, is_step_known=step is not None)
        return [replace(each, failures=list(map(at_that_step, each.failures))) for each in endings]

    def _step(self) -> int | None:
        printed = self._printed.steps.step
        return self._script.step + (printed or 0) if self._script and self._can_resume else printed

    def _next_start(self) -> Start:
        self.has_restarted = self._script is not None
        trainings = Trainings(self.run)
        for step, damage in trainings.find_checkpoints():
            self._warn_of_damage(step, damage)
        if not self.has_restarted:
            self._reach.add(trainings.steps)
            self._recall_losses()
        # The command may also reach the job's other nodes itself, through srun.
        is_shared = self.group.size > 1 or os.getenv("SLURM_JOB_NUM_NODES", "1") != "1"
        parent = self.run.path.absolute() / SHARED_LINKS if is_shared else self.children.scratch
        parent.mkdir(exist_ok=True)
        link = Path(tempfile.mkdtemp(dir=parent))
        leave_orders(self.run, self._config, link, self.group.size)
        self._script = ScriptMessages(
            self.run, self._config, link, trainings, self._losses, is_restart=self.has_restarted
        )
        self._can_resume = self.run.command_record().can_resume
        self.run.logs.mkdir(exist_ok=True)
        return Start(self._attempt + 1, link, free_port("") if self.group.size > 1 else 0)

    def _recall_losses(self) -> None:
        for event in self.run.events("step") if self.run.command_record().can_resume else []:
            if "loss" in event:
                own_step = event.get("own_step") or event["step"]
                self._losses[event.get("training", 1)].remember(own_step, event["loss"])

    def _start_command(self, start: Start, launch_blocking: bool) -> CommandAttempt:
        place = self.group.placement
        heartbeats = Path(tempfile.mkdtemp(dir=self.children.scratch))
        node = f"-node-{place.index}" if place.index else ""
        log = self.run.logs / f"attempt-{start.attempt}{node}.log"
        self._printed.begin_attempt()
        call = keeper_call(self._command, start, place, heartbeats, launch_blocking)
        keeper = self.children.start(call, log=log, on_line=self._printed.steps.take)
        # Where any other loop goes on from shows only in the first step that it prints.
        from_step = self._script.trainings.saved_step if self._script and self._can_resume else self._history.step
        self._log("attempt", attempt=start.attempt, pids=[keeper.pid], from_step=from_step)
        limit = self._config.recovery.hang_seconds
        return CommandAttempt(keeper, start.link, heartbeats, None if limit == "auto" else limit, self.group.is_leader)

    def _tick(self) -> Verdict:
        script = self._script
        if script:
            was_training = script.is_training
            script.read()
            self._can_resume |= bool(script.latest)
            # A trainer's own reports are surer than its output, whose last bar arrives only after its death.
            if was_training or script.is_training or script.is_unfinished:
                self._printed.steps.pass_over()
        self._printed.read(has_trainers=self._can_resume)
        self._read_events()
        if script and (script.has_stopped or script.refusal):
            return Verdict.OVER
        if script and script.has_lost_a_trainer and self._config.run.checks == "refuse":
            return Verdict.FAILING
        return Verdict.OVER if self._printed.nan(has_ended=False) else Verdict.RUNNING

    def _ending(self, attempt: CommandAttempt, found: Diagnosis | None) -> Ending:
        script = self._script
        stop = self._stop
        if script and script.has_stopped:
            return Ending(["refresh" if script.is_leaking and not stop.asked else "stopped"])
        self.refusal = script.refusal if script else None
        if script and not found and not attempt.was_ended and (script.has_lost_a_trainer or script.is_training):
            found = self._lost_trainer(attempt)
        # After a NaN, the loop's own checkpoints may hold it too, so a restart cannot be trusted.
        if final := self.refusal or self._printed.nan(has_ended=not (found or attempt.was_ended)):
            return Ending([], [replace(self._failure(final, attempt), is_final=True)], stop.asked)
        if found:
            return Ending([], [self._failure(found, attempt)], stop.asked)
        # A command that exits in good order on a stop signal has not finished for that.
        if stop.asked and (stop.at_once or attempt.was_signalled or (script and not script.has_trained)):
            return Ending(["stopped"])
        if attempt.was_ended:  # by a failure on another node
            return Ending([], [], stop.asked)
        if final := (script and script.ruin) or self._earlier_nan():
            return Ending([], [replace(self._failure(final, attempt), is_final=True)])
        self._printed.judge()
        return Ending(["finished"])

    def _lost_trainer(self, attempt: CommandAttempt) -> Diagnosis | None:
        """The command has exited with 0, though one of its trainings died."""
        found = attempt.lost_process()
        if self._config.run.checks == "refuse":
            return found
        self._log("warning", code="crash", message=f"a training died, and the command went on: {found.evidence}")
        return None

    def _earlier_nan(self) -> Diagnosis | None:
        """A loop that has saved its NaN at its last step would finish at once when it is started again."""
        last = self._history.failures[-1] if self._history.failures else {}
        is_unmended = str(last.get("message")).startswith(PRINTED_NAN) and not self._printed.steps.has_finite_loss
        if not is_unmended or self._can_resume or self._config.run.checks != "refuse":
            return None
        return Diagnosis("nonfinite", f"{PRINTED_NAN} in its last attempt, and no other since", fix=NAN_FIX)

    def _failure(self, found: Diagnosis, attempt: CommandAttempt) -> Failure:
        if found.evidence.startswith("ModuleNotFoundError"):
            found = replace(found, fix="install that package for the Python that the command runs")
        return Failure(
            **vars(replace(found, fix=found.fix or FIXES.get(found.cause, ""))),
            time=time.time(),
            step=0,
            rank=self.group.placement.index,
            log=str(attempt.log),
        )

    def _record_files(self, began: float) -> None:
        """Notes the code that has run, and the files that the command names as it leaves them."""
        if self._script:
            record = self.run.command_record()
            files = {
                *named_files(self._command.words, self._command.folder),
                *filter(is_own_code, self._script.sources),
            }
            files |= {Path(name) for name in record.files if name.endswith(INPUTS)}  # A killed process names none.
            self.run.write_command_record(replace(record, files=fingerprints(sorted(files), started=began)))

    def _has_progressed(self) -> bool:
        if self._script and self._reach.add(self._script.trainings.steps_reached):
            return True
        if self._printed.steps.step is not None:
            return self._printed.has_progressed()
        if self._can_resume or self._seconds < LITTLE_WORK_SECONDS:
            return False
        self._doubtful_attempts += self._seconds < SURE_PROGRESS_SECONDS
        return self._seconds >= SURE_PROGRESS_SECONDS or self._doubtful_attempts <= MOST_DOUBTFUL_ATTEMPTS

    def _decide(self, failure: Failure, earlier: Sequence[Failure]) -> Decision[int]:
        return self.group.run_on_leader(Decision[int], lambda: self._choose(failure, earlier))

    def _choose(self, failure: Failure, earlier: Sequence[Failure]) -> Decision[int]:
        assert self._script
        size = self._script.micro_batch_size
        half = size // 2
        smaller = (half, f"micro-batches of at most {half}, at the same global batch") if half else None
        why_not_smaller = "its micro-batch is 1 already" if size else "ftlaunch cannot make this loop's batch smaller"
        remedies = Remedies(
            plan=0,
            max_restarts=self._config.recovery.max_restarts,
            smaller=lambda: smaller,
            wider=lambda: None,
            why_nonfinite=lambda: ("it came back, so the learning rate or these steps' rows are likely", failure.fix),
            why_not_smaller=why_not_smaller,
        )
        decision = choose(remedies, failure, earlier)
        if decision.action == "stop" or self._can_resume or self._config.recovery.restart_command:
            return decision
        if failure.cause == "unknown" and self._seconds < LITTLE_WORK_SECONDS:  # A slip in the script, most likely.
            return Decision(action="stop", plan=0, fix=failure.fix)
        remark = f"the command is not known to resume, so a restart might lose {duration(self._seconds)} of work"
        fix = f"{failure.fix or CAUSES[failure.cause].fix}; {ASK_TO_RESTART}"
        return Decision(action="stop", plan=0, remark=remark, fix=fix)

    def _adopt(self, plan: int) -> None:
        if plan and self._script and self._script.latest:
            self._script.trainings.update(self._script.latest, micro_batch_size=plan)

    def _last_step(self, status: str) -> int:
        if self._script and self._can_resume and status != "failed":
            return self._script.trainings.saved_step
        return self._history.step
