"""Starts workers, names their deaths, and starts new ones. It owns no model and touches no device.

With several supervisors (torchrun, SLURM), each runs this same loop, and the first one writes the run's history.
"""

import signal
import socket
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ftlaunch.cluster.group import Group, NodeLost
from ftlaunch.common.secrets import redacted
from ftlaunch.common.serialization import from_json
from ftlaunch.common.system import free_port, on_stop_signals
from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Examples
from ftlaunch.failures.signatures import Weight
from ftlaunch.findings import Exit, Refusal
from ftlaunch.hardware.environment import unless_set_by_user
from ftlaunch.planning.plan import Plan, PlannerInputs
from ftlaunch.processes.children import Children
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.processes.task import ChildTask
from ftlaunch.run import checkpoints
from ftlaunch.run.events import Event, EventReader, drop_torn_line
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History
from ftlaunch.run.job import Job
from ftlaunch.supervisor.attempt import Attempt, Ending, StopRequest
from ftlaunch.supervisor.policy import Decision, Failure, decide, first_cause, without_determinism, without_gpu

EXITS = {"finished": Exit.DONE, "failed": Exit.FAILED, "stopped": Exit.STOPPED}
RESERVE_BYTES = 2**17
VANISHED = ChildTask[[list[str]], list[str]]("ftlaunch.hardware.nvml:vanished", "asking NVML", seconds=30)
WRITE_BASE = ChildTask[[RunFolder], None](
    "ftlaunch.training.base_copy:write_base", "writing the starting weights", seconds=6 * 3600, idle_seconds=600
)


@dataclass(frozen=True)
class Start:
    """What the leader decides for an attempt."""

    attempt: int
    from_step: int
    port: int
    has_base: bool


@dataclass(frozen=True, kw_only=True)
class PreparedRun:
    """What the checks leave a supervisor with."""

    inputs: PlannerInputs
    plan: Plan
    total_steps: int
    weights: str
    """The folder of the base model on this node."""
    gpu_ids: list[str]
    """This node's usable GPUs, in the order of the ranks that take them."""


@dataclass
class Supervisor:
    run: RunFolder
    prepared: PreparedRun
    children: Children
    group: Group
    on_event: Callable[[Event], None]
    """Gets each new event of the run, and a failure that could not be recorded."""
    on_tick: Callable[[Phase], None]

    def __post_init__(self) -> None:
        self.inputs, self.plan, self.gpu_ids = self.prepared.inputs, self.prepared.plan, list(self.prepared.gpu_ids)
        self._stop = StopRequest()
        self._reserve = self.run.path / ".reserve"
        self._attempt = 0
        self._wrong_results: Counter[int] = Counter()
        self._reader, self._history = EventReader(self.run.events_file), History()

    def supervise(self) -> Exit:
        """Starts attempts until the run has finished, failed for good or been stopped, and records that end."""
        on_stop_signals(self._on_signal)
        if self.group.is_leader:
            drop_torn_line(self.run.events_file)
            self._reserve.write_bytes(bytes(RESERVE_BYTES))  # Given up at the end, so a full disk can be recorded.
            self._history.catch_up(self._reader)
            self._attempt = self._history.attempts
        try:
            status = self._attempt_until_over()
        except NodeLost as lost:
            status = "stopped" if self._stop.asked else "failed"
            if status == "failed":
                failure = Failure("communication", str(lost), time=time.time(), step=0)
                self._announce(failure, Decision(action="stop", plan=self.plan, fix=lost.fix), everyone=True)
        if self.group.is_leader:
            self._reserve.unlink(missing_ok=True)
            checkpoints.remove_unfinished(self.run.checkpoints)
            self._read_events()
            saved = checkpoints.last_step(self.run.checkpoints)
            self._log("end", status=status, step=self._history.step if status == "failed" else saved)
        return EXITS[status]

    def _on_signal(self, number: int, _frame: object) -> None:
        self._stop.at_once |= self._stop.asked and number == signal.SIGINT
        self._stop.asked = True
        self.group.shorten_timeout()

    def _attempt_until_over(self) -> str:
        earlier: list[Failure] = []
        highest = self.group.all_gather(int, self._history.highest_step)[0]
        decision = None
        while True:
            endings = self._run_attempt(launch_blocking=bool(decision and decision.launch_blocking))
            reasons = [reason for ending in endings for reason in ending.exit_reasons]
            failures = [failure for ending in endings for failure in ending.failures]
            if "finished" in reasons:
                return "finished"
            if "stopped" in reasons or any(ending.stop_requested for ending in endings):
                return "stopped"
            self._read_events()
            if (reached := self.group.all_gather(int, self._history.highest_step)[0]) > highest:
                highest, earlier = reached, []
            if reasons:
                continue  # The workers saved, and asked for a fresh start: their memory was creeping up.

            failure = first_cause(failures)
            if relaxed := without_determinism(self.inputs, self.plan, failure):
                self._log("note", message=redacted(relaxed[1]), code=failure.cause)
                self._adopt(relaxed[0])
                continue
            decision = decide(self.inputs, self.plan, failure, earlier)
            is_lost = failure.cause == "gpu_lost" and self.plan.device == "cuda"
            if decision.action == "retry" and (is_lost or self._is_wrong_again(failure)):
                decision = self._drop_gpu(failure)
            self._announce(failure, decision)
            if decision.action == "stop":
                return "failed"
            earlier.append(failure)
            self._adopt(decision.plan)
            deadline = time.monotonic() + decision.delay
            while time.monotonic() < deadline and not self._stop.asked:
                time.sleep(0.05)

    def _read_events(self) -> None:
        for event in self._reader.read() if self.group.is_leader else []:
            self._history.add(event)
            if "plan" in event:  # A single worker shrinks its plan in place.
                self._adopt(from_json(Plan, event["plan"]))
            self.on_event(event)

    def _tick(self, phase: Phase) -> None:
        self._read_events()
        self.on_tick(phase)

    def _adopt(self, plan: Plan) -> None:
        if plan != self.plan and self.group.is_leader:
            self.run.write_plan(plan)
        self.plan = plan

    def _run_attempt(self, launch_blocking: bool) -> list[Ending]:
        start = self.group.run_on_leader(Start, self._next_start)
        self._attempt = start.attempt
        self.group.begin_round(self._attempt)
        jobs = self._jobs(start)
        environment = unless_set_by_user(self.plan.environment)
        gpus = self.plan.gpus or None if self.plan.strategy == "device_map" else jobs[0].local_processes
        used = self.gpu_ids[:gpus] if self.plan.device == "cuda" else []
        if launch_blocking:
            environment["CUDA_LAUNCH_BLOCKING"] = "1"
        if self.plan.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        elif used:
            is_rocm = self.inputs.machine.torch.hip  # There, HIP's own variable wins.
            environment["HIP_VISIBLE_DEVICES" if is_rocm else "CUDA_VISIBLE_DEVICES"] = ",".join(used)
        self.run.logs.mkdir(exist_ok=True)
        logs = [self.run.logs / f"attempt-{self._attempt}-rank-{job.rank}.log" for job in jobs]
        attempt = Attempt(self.children, jobs, environment, logs)
        host = socket.gethostname()
        everyone = self.group.all_gather(tuple[str, list[int]], (host, attempt.pids))
        pids = [pid for each, theirs in everyone if each == host for pid in theirs]
        self._log("attempt", attempt=self._attempt, pids=pids, from_step=start.from_step)
        for job in jobs:
            job.go_file.touch()
        ending = attempt.watch(self.group, self._stop, self._tick)
        if used and ending.failures:
            ending.failures.extend(self._vanished_gpus(used, jobs, first_cause(ending.failures)))
        return self.group.all_gather(Ending, ending)

    def _vanished_gpus(self, used: list[str], jobs: list[Job], seen: Failure) -> list[Failure]:
        """Asks NVML which GPUs fell off the bus. To a worker that is a launch failure or a hang like any other."""
        if seen.cause not in ("cuda_fault", "hang", "communication", "crash", "device_mismatch", "driver_mismatch"):
            return []
        try:
            gone = self.children.run(VANISHED(used))
        except Refusal:
            return []
        ranks = {gpu: jobs[0].rank - jobs[0].local_rank + used.index(gpu) % jobs[0].local_processes for gpu in gone}
        lost = replace(seen, cause="gpu_lost", weight=Weight.ROOT, time=0, fix="")
        return [
            replace(lost, evidence=f"{gpu} no longer answers, after: {seen.evidence}", rank=ranks[gpu]) for gpu in gone
        ]

    def _next_start(self) -> Start:
        for step, damage in checkpoints.set_aside_damaged(self.run.checkpoints):
            message = f"the checkpoint of step {step} is damaged ({damage}); going back to the one before"
            self._log("warning", code="checkpoint_damaged", message=message, step=step)
        if not self.run.base.exists() and self.run.record().needs_base(self.plan):
            self.children.run(WRITE_BASE(self.run))
        port = free_port("" if self.group.size > 1 else "127.0.0.1")
        return Start(self._attempt + 1, checkpoints.last_step(self.run.checkpoints), port, self.run.base.exists())

    def _jobs(self, start: Start) -> list[Job]:
        place, count = self.group.placement, self.plan.processes // self.group.size
        scratch = Path(tempfile.mkdtemp(dir=self.children.scratch))
        return [
            Job(
                run=RunFolder(self.run.path.absolute()),
                config=self.inputs.config,
                plan=self.plan,
                from_step=start.from_step,
                weights=str(self.run.base.absolute()) if start.has_base else self.prepared.weights,
                scratch=scratch,
                rank=place.index * count + offset,
                local_rank=place.local_index + offset,
                local_processes=place.local_size * count,
                address=place.address,
                port=start.port,
            )
            for offset in range(count)
        ]

    def _is_wrong_again(self, failure: Failure) -> bool:
        """Counts wrong results against the device. Unlike other failures, they are not forgiven by progress."""
        if not failure.blames_device:
            return False
        self._wrong_results[failure.rank] += 1
        return self._wrong_results[failure.rank] > 1

    def _drop_gpu(self, failure: Failure) -> Decision:
        """Plans without that rank's GPU. Every node gives one up, so that they stay alike."""
        node, lost = divmod(failure.rank, self.plan.processes // self.group.size)
        self.inputs, decision = without_gpu(self.inputs, self.plan, lost, failure.cause)
        if decision.action == "retry":
            self._wrong_results.clear()  # The ranks get other devices.
            del self.gpu_ids[lost if node == self.group.placement.index else -1]
            if self.group.is_leader:  # The next launch looks at the machine afresh.
                self.run.write_record(replace(self.run.record(), plan_key=""))
        return decision

    def _announce(self, failure: Failure, decision: Decision, everyone: bool = False) -> None:
        if decision.action == "stop" and self.group.is_leader:
            self._reserve.unlink(missing_ok=True)
            checkpoints.remove_unfinished(self.run.checkpoints)
        rows = []
        if decision.show_rows and failure.step:
            examples = Examples(self.run.data, "train")
            rows = [examples.origin(row) for row in rows_of_step(self.inputs.config, len(examples), failure.step)]
        fields = {
            "cause": failure.cause,
            "action": decision.action,
            "message": redacted(failure.evidence),
            "step": failure.step,
            "rank": failure.rank,
            "remark": decision.remark,
            "fix": decision.fix,
            "rows": rows,
            "log": failure.log and str(Path(self.run.logs.name) / Path(failure.log).name),
        }
        if not self._log("failure", **fields) and (everyone or self.group.is_leader):
            self.on_event({"event": "failure", **fields})
        self._read_events()

    def _log(self, event: str, **fields: Any) -> bool:
        if self.group.is_leader:
            with suppress(OSError):
                self.run.log_event(event, **fields)
                return True
        return False
