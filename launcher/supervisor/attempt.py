"""One supervisor's workers, from their start to their end."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ftlaunch.cluster.group import Group
from ftlaunch.common.system import request_stacks
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.failures.signatures import Weight
from ftlaunch.processes.child import POLL_SECONDS, Child
from ftlaunch.processes.children import Children
from ftlaunch.processes.heartbeat import Beat, Phase, Watchdog, data_sent, read_beat, work_done
from ftlaunch.processes.task import ChildTask
from ftlaunch.run.job import ExitReason, Job
from ftlaunch.supervisor.policy import Failure

TRAIN = ChildTask[[Job], ExitReason]("ftlaunch.worker.main:train", "training", seconds=math.inf)
"""The `Watchdog` sets its deadline."""
CHECK_SECONDS = 0.2
GRACE_SECONDS = 1.0
SUSPENDED_SECONDS = 5.0
CONNECTION_FIX = (
    "set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME to an interface that all nodes share; "
    "NCCL_DEBUG=INFO logs the one that was tried"
)


@dataclass(frozen=True)
class Ending:
    """How an attempt ended for one supervisor."""

    exit_reasons: list[ExitReason] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)
    stop_requested: bool = False


@dataclass
class StopRequest:
    """Set by signal handlers."""

    asked: bool = False
    at_once: bool = False
    signal: int = 0


class Attempt:
    """Starts a worker for each job."""

    def __init__(self, children: Children, jobs: list[Job], environment: dict[str, str], logs: list[Path]) -> None:
        self._workers = [
            (job, children.start(TRAIN(job), environment=environment, log=log))
            for job, log in zip(jobs, logs, strict=True)
        ]
        self.pids = [child.pid for _, child in self._workers]

    def watch(self, group: Group, stop: StopRequest, on_tick: Callable[[Phase], None]) -> Ending:
        """Watches until the workers end, fail, hang or are stopped, and leaves none running."""
        try:
            failures = self._wait_for_trouble(group, stop, on_tick)
            if failures or stop.asked:
                group.raise_alarm()
            return Ending([child.result() for _, child in self._workers if child.has_returned()], failures, stop.asked)
        finally:
            for _, child in self._workers:
                child.kill()

    def _wait_for_trouble(self, group: Group, stop: StopRequest, on_tick: Callable[[Phase], None]) -> list[Failure]:
        """Returns the workers' failures; none if they have ended in order, or were stopped with nothing to save."""
        first_job = self._workers[0][0]
        limit = first_job.config.recovery.hang_seconds
        ranks_spin = first_job.plan.backend == "nccl"
        watchdog = Watchdog(None if limit == "auto" else limit, ranks_spin=ranks_spin)
        checked = time.monotonic()
        while any(child.poll() is None for _, child in self._workers) and not stop.at_once:
            failures = self._failures()
            if any(failure.weight > Weight.FOLLOWS for failure in failures):
                return failures
            if failures:
                return self._after_grace()
            time.sleep(POLL_SECONDS)
            if stop.asked:
                first_job.stop_file.touch()
            now = time.monotonic()
            if now - checked < CHECK_SECONDS:
                continue
            if now - checked > SUSPENDED_SECONDS:  # The whole job was suspended, and us with it.
                watchdog.start_over(now)
            checked = now

            beats = [read_beat(job.heartbeat_file) for job, _ in self._workers]
            on_tick(Phase(beats[0].phase))
            if stop.asked and all(beat.phase in (Phase.LOADING, Phase.CONNECTING) for beat in beats):
                return []
            if group.is_alarmed():
                self._dump_stacks()
                return self._after_grace()
            must_beat = all(keeps_a_pace(beat, limit != "auto") for beat in beats)
            hung = watchdog.is_hung(beats, 0 if must_beat else self._work_done(beats, ranks_spin), now)
            if group.others_progressed(watchdog.last_progress == now):
                watchdog.last_progress = now
            elif hung:
                return [self._hang(now - watchdog.last_progress)]
        return self._failures()

    def _work_done(self, beats: list[Beat], ranks_spin: bool) -> float:
        """Returns a number that grows while the workers compute, read or write. Spinning in NCCL does not count."""
        may_spin = [ranks_spin and beat.may_wait_for_others for beat in beats]
        return sum(map(work_done, self.pids, may_spin)) + (data_sent() if any(may_spin) else 0)

    def _after_grace(self) -> list[Failure]:
        """Collects failures after a moment: the rank with the real cause may still be on its way out."""
        deadline = time.monotonic() + GRACE_SECONDS
        for _, child in self._workers:
            child.wait(max(0, deadline - time.monotonic()))
        return self._failures()

    def _failures(self) -> list[Failure]:
        return [_failure(job, child, child.diagnose()) for job, child in self._workers if child.has_failed()]

    def _dump_stacks(self) -> None:
        """Has every living worker print its threads' stacks to its log."""
        for job, child in self._workers:
            if child.poll() is None and read_beat(job.heartbeat_file).count:
                request_stacks(child.pid, job.stacks_file)
        time.sleep(0.3)

    def _hang(self, seconds: float) -> Failure:
        """Blames the rank with the fewest heartbeats, for which the others wait."""
        job, child = min(self._workers, key=lambda worker: read_beat(worker[0].heartbeat_file).count)
        phase = Phase(read_beat(job.heartbeat_file).phase)
        doing = phase.name.lower().replace("_", " ")
        evidence = f"no progress for {seconds:.0f} s while {doing}; every rank's stack is in its log"
        cause, fix = ("communication", CONNECTION_FIX) if phase == Phase.CONNECTING else ("hang", "")
        failure = _failure(job, child, Diagnosis(cause, evidence, Weight.VAGUE, fix))
        self._dump_stacks()
        return failure


def keeps_a_pace(beat: Beat, has_fixed_limit: bool) -> bool:
    """Says whether a worker must send heartbeats even while it is busy.

    It must in training; and in an evaluation, once it is known how long a step takes.
    """
    return beat.phase in (Phase.TRAINING, Phase.CAPTURING) or (
        beat.phase == Phase.EVALUATING and (beat.step > 0 or has_fixed_limit)
    )


def _failure(job: Job, child: Child[ExitReason], found: Diagnosis) -> Failure:
    beat = read_beat(job.heartbeat_file)
    outcome = child.outcome()
    return Failure(
        **vars(found),
        time=outcome.time if outcome else time.time(),
        step=beat.step,
        rank=job.rank,
        micro_batch_size=beat.micro_batch_size,
        was_capturing=beat.phase == Phase.CAPTURING,
        log=str(child.log),
        is_final=bool(outcome and outcome.findings),
    )
