"""Supervises the workers of one of our recipes."""

import shutil
import socket
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from ftlaunch.cluster.group import Group
from ftlaunch.common.serialization import from_json
from ftlaunch.common.system import free_port
from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Examples
from ftlaunch.failures.signatures import Weight
from ftlaunch.findings import Exit, Refusal
from ftlaunch.generation.engine_link import link_of
from ftlaunch.hardware.environment import unless_set_by_user
from ftlaunch.planning.plan import Plan, PlannerInputs
from ftlaunch.processes.children import Children
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.processes.task import ChildTask
from ftlaunch.run import checkpoints
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.job import Job
from ftlaunch.supervisor.attempt import Attempt, Ending
from ftlaunch.supervisor.engines import Engine
from ftlaunch.supervisor.loop import Supervisor
from ftlaunch.supervisor.policy import (
    Decision,
    Failure,
    decide,
    first_cause,
    without_determinism,
    without_gpu,
    without_graphs,
)
from ftlaunch.supervisor.vllm_command import vllm_command, vllm_environment

VANISHED = ChildTask[[list[str]], list[str]]("ftlaunch.hardware.nvml:vanished", "asking NVML", seconds=30)
WRITE_BASE = ChildTask[[RunFolder], None](
    "ftlaunch.worker.base_copy:write_base", "writing the starting weights", seconds=6 * 3600, idle_seconds=600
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
    is_trial: bool = False


class WorkerSupervisor(Supervisor[Plan]):
    """Starts a worker for each of this supervisor's ranks. `on_tick` gets their phase a few times a second."""

    def __init__(
        self,
        run: RunFolder,
        prepared: PreparedRun,
        children: Children,
        group: Group,
        on_event: Callable[[Event], None],
        on_tick: Callable[[Phase], None],
    ) -> None:
        super().__init__(run, prepared.plan, children, group, on_event)
        self.prepared = prepared
        self.on_tick = on_tick
        self.inputs = prepared.inputs
        self.gpu_ids = list(prepared.gpu_ids)
        self._wrong_results: Counter[int] = Counter()
        self._engines: list[Engine] = []
        self._engines_serve: object = None
        """What they were started for."""

    def supervise(self) -> Exit:
        if self.group.is_leader:
            shutil.rmtree(self.run.engine, ignore_errors=True)
        try:
            return super().supervise()
        finally:
            self._stop_engines()
            if self.group.is_leader:
                shutil.rmtree(self.run.engine, ignore_errors=True)

    def _decide(self, failure: Failure, earlier: Sequence[Failure]) -> Decision[Plan] | None:
        if failure.cause in ("silent_corruption", "nonfinite") and self.inputs.config.workload.has_episodes:
            self._withdraw_episodes()
        relaxed = without_determinism(self.inputs, self.plan, failure) or without_graphs(self.plan, failure)
        if relaxed:
            plan, why = relaxed
            self._log("note", message=why, code=failure.cause)
            self._adopt(plan)
            return None
        decision = decide(self.inputs, self.plan, failure, earlier)
        is_lost = failure.cause == "gpu_lost" and self.plan.device == "cuda"
        if decision.action == "retry" and (is_lost or self._is_wrong_again(failure)):
            return self._drop_gpu(failure)
        return decision

    def _take(self, event: Event) -> None:
        if "plan" in event:  # Workers correct their plan in place, after a rehearsal or running out of memory.
            self._adopt(from_json(Plan, event["plan"]))
        super()._take(event)

    def _withdraw_episodes(self) -> None:
        """Has the steps after the last checkpoint sampled anew. Corrupt weights may have sampled them."""
        if self.group.is_leader:
            checkpoints.discard_after(self.run.checkpoints, checkpoints.last_step(self.run.checkpoints))

    def _rows_of(self, step: int) -> list[str]:
        examples = Examples(self.run.data, "train")
        rows = rows_of_step(self.inputs.config, len(examples), step, self.run.record().data.order)
        return list(map(examples.origin, rows))

    def _last_step(self, status: str) -> int:
        return self._history.step if status == "failed" else checkpoints.last_step(self.run.checkpoints)

    def _tick(self, phase: Phase) -> None:
        self._read_events()
        for engine in self._engines:
            engine.check()
        self.on_tick(phase)

    def _start_engines(self, job: Job) -> None:
        """Starts this node's vLLM servers, unless those of the last attempt still suit."""
        config = self.inputs.config
        plan = self.plan
        place = self.group.placement
        purpose = (plan.engine, plan.precision, job.weights, list(self.gpu_ids))
        if purpose == self._engines_serve or not plan.engine or config.generation.url or place.local_index:
            return
        self._stop_engines()
        self._engines_serve = purpose
        size = plan.engine.gpus
        groups = [self.gpu_ids[-size:] if size else []]
        if plan.engine.is_shared:
            groups = [self.gpu_ids[first : first + size] for first in range(0, job.local_processes, size)]
        command = partial(vllm_command, config, plan, self.run.record().vocabulary, job.weights)
        for number, gpus in enumerate(groups):
            link = link_of(job.run.engine, place.index // place.local_size, number)
            environment = vllm_environment(config, plan, gpus, bool(self.inputs.machine.torch.hip))
            log = self.run.logs / f"{link.name}.log"
            self._engines.append(
                Engine(self.children, link, command, environment, log, config.recovery.max_restarts, self._note_restart)
            )

    def _note_restart(self, message: str, log: Path) -> None:
        with suppress(OSError):
            self.run.log_event(
                "failure",
                cause="engine",
                action="retry",
                message=message,
                step=self._history.step + 1,
                remark="it is restarted while the step waits",
                log=f"{self.run.logs.name}/{log.name}",
            )

    def _stop_engines(self) -> None:
        while self._engines:
            self._engines.pop().stop()

    def _adopt(self, plan: Plan) -> None:
        if plan != self.plan and self.group.is_leader:
            self.run.write_plan(plan)
        self.plan = plan

    def _run_attempt(self, launch_blocking: bool) -> list[Ending]:
        start = self.group.run_on_leader(Start, self._next_start)
        self._attempt = start.attempt
        self.group.begin_round(self._attempt)
        jobs = self._jobs(start)
        used = self._used_gpus(jobs[0].local_processes)
        environment = self._environment(used, launch_blocking)
        self.run.logs.mkdir(exist_ok=True)
        logs = [self.run.logs / f"attempt-{self._attempt}-rank-{job.rank}.log" for job in jobs]
        self._start_engines(jobs[0])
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
        endings = self.group.all_gather(Ending, ending)
        self._read_events()
        self.plan = self.group.all_gather(Plan, self.plan)[0]  # Only the leader reads what the workers made of it.
        return endings

    def _used_gpus(self, local_processes: int) -> list[str]:
        """Returns the ids of this node's GPUs that the plan uses."""
        if self.plan.device != "cuda":
            return []
        if self.plan.strategy == "device_map":
            return self.gpu_ids[: self.plan.gpus or None]
        return self.gpu_ids[:local_processes]

    def _environment(self, gpus: list[str], launch_blocking: bool) -> dict[str, str]:
        """Returns the variables that the workers get."""
        environment = unless_set_by_user(self.plan.environment)
        if launch_blocking:
            environment["CUDA_LAUNCH_BLOCKING"] = "1"
        if self.plan.device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = "-1"
        elif gpus:
            is_rocm = self.inputs.machine.torch.hip  # There, HIP's own variable wins.
            environment["HIP_VISIBLE_DEVICES" if is_rocm else "CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        return environment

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
        """Finds the checkpoint to start from, and writes the starting weights if the plan needs its own."""
        self._set_aside_damaged()
        if not self.run.base.exists() and self.run.record().needs_base(self.plan):
            self.children.run(WRITE_BASE(self.run))
        port = free_port("" if self.group.size > 1 else "127.0.0.1")
        return Start(self._attempt + 1, checkpoints.last_step(self.run.checkpoints), port, self.run.base.exists())

    def _jobs(self, start: Start) -> list[Job]:
        """Returns a job for each of this supervisor's ranks."""
        place = self.group.placement
        count = self.plan.processes // self.group.size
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
                is_trial=self.prepared.is_trial,
            )
            for offset in range(count)
        ]

    def _is_wrong_again(self, failure: Failure) -> bool:
        """Counts wrong results against the device. Unlike other failures, they are not forgiven by progress."""
        if not failure.blames_device:
            return False
        self._wrong_results[failure.rank] += 1
        return self._wrong_results[failure.rank] > 1

    def _drop_gpu(self, failure: Failure) -> Decision[Plan]:
        """Plans without that rank's GPU. Every node gives one up, so that they stay alike."""
        node, lost = divmod(failure.rank, self.plan.processes // self.group.size)
        self.inputs, decision = without_gpu(self.inputs, self.plan, lost, failure.cause)
        if decision.action == "retry":
            self._wrong_results.clear()  # The ranks get other devices.
            del self.gpu_ids[lost if node == self.group.placement.index else -1]
            if self.group.is_leader:  # The next launch looks at the machine afresh.
                self.run.write_record(replace(self.run.record(), plan_key=""))
        return decision
