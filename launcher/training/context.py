"""What a recipe can see of its run: settings, data, its rank and the history."""

import logging
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from ftlaunch.common.system import spills_gpu_memory
from ftlaunch.compute.cuda_attention import use_lean_attention
from ftlaunch.data.store import Examples
from ftlaunch.findings import refuse
from ftlaunch.planning.plan import PlannerInputs
from ftlaunch.processes.heartbeat import HeartbeatWriter, Phase
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.job import Job
from ftlaunch.training.determinism import make_deterministic

T = TypeVar("T")
# The supervisor's watchdog ends a hang. The process group must not end a slow save first.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
log = logging.getLogger(__name__)


class Context:
    def __init__(self, job: Job, heartbeat: HeartbeatWriter) -> None:
        self.job, self.heartbeat = job, heartbeat
        self.config, self.plan = job.config, job.plan
        self.rank, self.world = job.rank, job.plan.processes
        self.run = RunFolder(Path(job.run))
        self.record = self.run.record()
        self.train_rows, self.eval_rows = Examples(self.run.data, "train"), Examples(self.run.data, "eval")
        trust = self.config.model.trust_remote_code
        self.tokenizer = AutoTokenizer.from_pretrained(self.run.tokenizer, trust_remote_code=trust)
        self.device = torch.device(self.plan.device)
        torch.set_num_threads(self.plan.threads)
        if self.plan.deterministic:
            make_deterministic()
        if self.plan.device == "cuda":
            self.device = torch.device("cuda", job.local_rank)
            self._set_up_cuda()
        if self.world > 1:
            self._connect()

    def _set_up_cuda(self) -> None:
        torch.cuda.set_device(self.device)
        use_lean_attention()
        if spills_gpu_memory():  # A plan that is too large must fail, so that it shrinks, and not crawl.
            is_spread = self.plan.strategy == "device_map"
            for index in range(torch.cuda.device_count()) if is_spread else [self.device.index]:
                free, total = torch.cuda.mem_get_info(index)
                torch.cuda.set_per_process_memory_fraction(free / total, index)

    def _connect(self) -> None:
        """NCCL connects at its first collective. One is made here, where the watchdog gives it little time."""
        self.heartbeat.beat(Phase.CONNECTING)
        # FSDP's offloaded shards are reduced on the host.
        backend = "cpu:gloo,cuda:nccl" if self.plan.offload else self.plan.backend
        dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
        count = torch.ones(1, device=self.device)
        dist.all_reduce(count)
        if count.item() != self.world:
            message = f"the first all-reduce counted {count.item():g} of {self.world} processes"
            raise refuse("communication", message, "set NCCL_P2P_DISABLE=1, and run `ftlaunch doctor` on each node")
        self.heartbeat.beat(Phase.LOADING)

    @property
    def planner_inputs(self) -> PlannerInputs:
        return self.record.planner_inputs(self.config)

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        values = [value] * self.world
        if self.world > 1:
            with self.heartbeat.waiting():
                dist.all_gather_object(values, value)
        return values

    def event(self, event: str, **fields: Any) -> None:
        if self.rank == 0:
            self.run.log_event(event, **fields)
        log.info("%s %s", event, "" if event == "failure" else fields)
