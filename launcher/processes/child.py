"""The parent's side of one child: waiting for it within its deadline, and naming its death."""

import signal
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar

from ftlaunch.common.cgroup import oom_kill_count
from ftlaunch.common.files import write_problem
from ftlaunch.common.serialization import from_json, read_json
from ftlaunch.common.system import kill_tree
from ftlaunch.common.terminal import duration, err, say
from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import Diagnosis, diagnose_exit, diagnose_lines
from ftlaunch.failures.signatures import Weight
from ftlaunch.findings import Refusal, refuse
from ftlaunch.processes.heartbeat import work_done
from ftlaunch.processes.output import Output
from ftlaunch.processes.task import Call, Outcome

R = TypeVar("R")
POLL_SECONDS = 0.02
REMINDER_SECONDS = 30
LOG_LINES = 400


@dataclass(frozen=True)
class Child(Generic[R]):
    call: Call[R]
    pid: int
    exit_status: Callable[[], int | None]
    output: Output
    log: Path
    outcome_file: Path
    earlier_oom_kills: int = field(default_factory=oom_kill_count)

    def poll(self) -> int | None:
        """Returns the exit status, negative for a signal, once the log is complete; None while the child runs."""
        status = self.exit_status()
        if status is not None:
            self.output.drain()
        return status

    def wait(self, seconds: float) -> int | None:
        deadline = time.monotonic() + seconds
        while (status := self.poll()) is None and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            kill_tree(self.pid)
            self.wait(30)  # A process stuck in a driver call may never end.

    def outcome(self) -> Outcome | None:
        try:
            return from_json(Outcome, read_json(self.outcome_file))
        except (OSError, ValueError):
            return None

    def has_returned(self) -> bool:
        return bool((outcome := self.outcome()) and not outcome.error)

    def has_failed(self) -> bool:
        return self.poll() is not None and not self.has_returned()

    def met_oom_killer(self) -> bool:
        return oom_kill_count() > self.earlier_oom_kills

    def result(self) -> R:
        """Waits for the function's result. Any other end, a missed deadline too, is a `Refusal`."""
        doing = self.call.task.doing
        try:
            outcome = self.outcome()
            overdue = None if outcome else self._wait_until_overdue()
        finally:
            self.kill()
        outcome = outcome or self.outcome()
        if outcome and not outcome.error:
            return from_json(self.call.result_type, outcome.result)
        if outcome and outcome.findings:
            raise Refusal(*outcome.findings)
        if overdue:
            raise refuse("hang", f"{doing} {overdue}", "check the network and the disks, and run `ftlaunch doctor`")
        found = self._diagnose(outcome)
        fix = found.fix or CAUSES[found.cause].fix
        if found.cause == "unknown":
            with tempfile.NamedTemporaryFile(prefix="ftlaunch-", suffix=".log", delete=False) as kept:
                kept.write(self.log.read_bytes())
            fix = f"the traceback is in {kept.name}"
        raise refuse(found.cause, f"{doing} failed: {found.evidence}", fix)

    def diagnose(self) -> Diagnosis:
        """Names the cause of a child that `has_failed`."""
        return self._diagnose(self.outcome())

    def _diagnose(self, outcome: Outcome | None) -> Diagnosis:
        status = self.poll() or 0
        if outcome and outcome.findings:
            return Diagnosis(outcome.findings[0].code, outcome.findings[0].message, fix=outcome.findings[0].fix)
        if problem := write_problem(scratch := self.outcome_file.parent):
            evidence = f"the temporary folder {scratch.parent} cannot be written to: {problem}"
            return Diagnosis("disk_full", evidence, fix="free some space there, or set TMPDIR to another folder")
        logged = diagnose_lines(self.output.last_lines()[-LOG_LINES:])
        if outcome:
            lines = outcome.error.splitlines()
            found = diagnose_lines(lines) or Diagnosis("unknown", lines[-1], Weight.VAGUE)
            # The log may hold the truth behind the error, as a device-side assert does behind a cuBLAS status.
            may_hide = found.cause in ("cuda_fault", "communication", "index_out_of_range")
            return (
                logged if may_hide and logged and logged.weight >= found.weight and logged.cause != "unknown" else found
            )
        if sys.platform != "win32" and status == -signal.SIGKILL:
            by_kernel = self.met_oom_killer()
            return Diagnosis("host_out_of_memory", "ended by the OOM killer") if by_kernel else diagnose_exit(status)
        return logged if logged and logged.cause not in ("unknown", "crash") else diagnose_exit(status)

    def _wait_until_overdue(self) -> str | None:
        """Says how the child missed its deadline; None once it has ended."""
        task = self.call.task
        work = 0.0
        began = active = time.monotonic()
        while self.wait(min(REMINDER_SECONDS, task.seconds, task.idle_seconds)) is None:
            now = time.monotonic()
            done = work_done(self.pid, may_spin=False) + self.output.characters
            if abs(done - work) > 1:
                work = done
                active = now
            if now - began >= task.seconds:
                return f"did not finish in {duration(task.seconds)}"
            if now - active >= task.idle_seconds:
                return f"made no progress for {duration(now - active)}"
            say(f"still {task.doing} ({duration(now - began)})", console=err)
        return None
