"""Starts attempts, names their deaths, and starts new ones. It owns no model and touches no device.

With several supervisors (torchrun, SLURM), each runs this same loop, and the first one writes the run's history.
"""

import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic

from ftlaunch.cluster.group import Group, NodeLost
from ftlaunch.common.secrets import redacted
from ftlaunch.common.system import on_stop_signals
from ftlaunch.findings import Exit
from ftlaunch.processes.children import Children
from ftlaunch.run import checkpoints
from ftlaunch.run.events import Event, EventReader, drop_torn_line
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History
from ftlaunch.supervisor.attempt import Ending, StopRequest
from ftlaunch.supervisor.policy import Decision, Failure, P, first_cause

EXITS = {"finished": Exit.DONE, "failed": Exit.FAILED, "stopped": Exit.STOPPED}
RESERVE_BYTES = 2**17


class Supervisor(ABC, Generic[P]):
    """The loop that recipes and users' own commands share. `P` is the plan: what a failure may change."""

    def __init__(
        self, run: RunFolder, plan: P, children: Children, group: Group, on_event: Callable[[Event], None]
    ) -> None:
        """`on_event` gets each new event of the run, and a failure that could not be recorded."""
        self.run = run
        self.plan = plan
        self.children = children
        self.group = group
        self.on_event = on_event
        self._stop = StopRequest()
        self._reserve = run.path / ".reserve"
        self._attempt = 0
        self._highest_step = 0
        self._reader = EventReader(run.events_file)
        self._history = History()

    @abstractmethod
    def _run_attempt(self, launch_blocking: bool) -> list[Ending]:
        """Runs one attempt, and returns how it ended for each supervisor."""

    @abstractmethod
    def _decide(self, failure: Failure, earlier: Sequence[Failure]) -> Decision[P] | None:
        """Decides what follows a failure. With None, the next attempt starts at once, and no failure is recorded."""

    @abstractmethod
    def _adopt(self, plan: P) -> None:
        """Goes on with this plan, and stores it."""

    @abstractmethod
    def _last_step(self, status: str) -> int:
        """Returns the step that the `end` event records."""

    def _rows_of(self, step: int) -> list[str]:
        """Returns where a step's rows are in the data's files, if that is known."""
        return []

    def _has_progressed(self) -> bool:
        """Returns whether the last attempt got further than any before it. The leader's answer counts."""
        return self._history.highest_step > self._highest_step or self._history.has_ended_trial

    def supervise(self) -> Exit:
        """Starts attempts until the run has finished, failed for good or been stopped, and records that end."""
        on_stop_signals(self._on_signal)
        if self.group.is_leader:
            drop_torn_line(self.run.events_file)
            self._reserve.write_bytes(bytes(RESERVE_BYTES))  # Given up at the end, so a full disk can be recorded.
            self._history.catch_up(self._reader)
            self._attempt = self._history.attempts
        exit_status = None
        try:
            status = self._attempt_until_over()
        except NodeLost as lost:
            status = "stopped" if self._stop.asked else "failed"
            if status == "failed":
                failure = Failure("communication", str(lost), time=time.time(), step=0)
                self._announce(failure, Decision(action="stop", plan=self.plan, fix=lost.fix), everyone=True)
                exit_status = Exit.NODE_LOST if self.group.placement.is_in_job else None
        if self.group.is_leader:
            self._reserve.unlink(missing_ok=True)
            checkpoints.remove_unfinished(self.run.checkpoints)
            self._read_events()
            self._log("end", status=status, step=self._last_step(status))
        return exit_status or EXITS[status]

    def _on_signal(self, number: int, _frame: object) -> None:
        """Asks the workers to save and stop. A second Ctrl-C ends them at once."""
        if self._stop.asked and number == signal.SIGINT:
            self._stop.at_once = True
        self._stop.asked = True
        self._stop.signal = number
        self.group.shorten_timeout()

    def _attempt_until_over(self) -> str:
        """Returns the status of the `end` event."""
        earlier: list[Failure] = []
        decision = None
        while True:
            self._highest_step = self._history.highest_step
            endings = self._run_attempt(launch_blocking=bool(decision and decision.launch_blocking))
            reasons = [reason for ending in endings for reason in ending.exit_reasons]
            failures = [failure for ending in endings for failure in ending.failures]
            if "finished" in reasons:
                return "finished"
            if "stopped" in reasons or any(ending.stop_requested for ending in endings):
                return "stopped"
            self._read_events()
            if self.group.all_gather(bool, self._has_progressed())[0]:
                earlier = []
            if reasons:
                continue  # The workers asked for a fresh start: their memory was creeping up, or a trial is over.

            failure = first_cause(failures)
            decision = self._decide(failure, earlier)
            if not decision:
                continue
            self._announce(failure, decision)
            if decision.action == "stop":
                return "failed"
            earlier.append(failure)
            self._adopt(decision.plan)
            self._back_off(decision.delay)

    def _back_off(self, seconds: float) -> None:
        """Waits, unless a stop is asked for meanwhile."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline and not self._stop.asked:
            time.sleep(0.05)

    def _read_events(self) -> None:
        """Takes in the events that have been written since the last call."""
        if self.group.is_leader:
            for event in self._reader.read():
                self._take(event)

    def _take(self, event: Event) -> None:
        self._history.add(event)
        self.on_event(event)

    def _set_aside_damaged(self) -> None:
        for step, damage in checkpoints.set_aside_damaged(self.run.checkpoints):
            self._warn_of_damage(step, damage)

    def _warn_of_damage(self, step: int, damage: str) -> None:
        message = f"the checkpoint of step {step} is damaged ({damage}); going back to the one before"
        self._log("warning", code="checkpoint_damaged", message=message, step=step)

    def _announce(self, failure: Failure, decision: Decision[P], everyone: bool = False) -> None:
        """Records a failure and its decision. If that cannot be written, the leader or `everyone` still shows it."""
        if decision.action == "stop" and self.group.is_leader:
            self._reserve.unlink(missing_ok=True)
            checkpoints.remove_unfinished(self.run.checkpoints)
        fields = {
            "cause": failure.cause,
            "action": decision.action,
            "message": redacted(failure.evidence),
            "step": failure.step,
            "rank": failure.rank,
            "remark": decision.remark,
            "fix": decision.fix,
            "rows": self._rows_of(failure.step) if decision.show_rows and failure.step else [],
            "log": failure.log and str(Path(self.run.logs.name) / Path(failure.log).name),
        }
        if not self._log("failure", **fields) and (everyone or self.group.is_leader):
            self.on_event({"event": "failure", **fields})
        self._read_events()

    def _log(self, event: str, **fields: Any) -> bool:
        """Appends an event if this is the leader and the disk has room. Says whether it did."""
        if self.group.is_leader:
            with suppress(OSError):
                self.run.log_event(event, **fields)
                return True
        return False
