"""What a recipe can see of its run: settings, data, its rank and the history."""

import logging
import socket
import threading
from collections.abc import Iterable
from typing import Any, Final, TypeVar

import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from ftlaunch.data.store import Examples
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run.job import Job

T = TypeVar("T")
log = logging.getLogger(__name__)


class Context:
    def __init__(self, job: Job, heartbeat: HeartbeatWriter, device: torch.device) -> None:
        self.job, self.heartbeat, self.device = job, heartbeat, device
        self.config, self.rank, self.world = job.config, job.rank, job.plan.processes
        self.plan: Final = job.plan
        """As the attempt began. `Recipe.plan` also follows what running out of memory has changed since."""
        self.run, self._events_lock = job.run, threading.Lock()
        self.host_group: Any = None
        """For small objects, where the default group would send them through the GPUs and wait for those."""
        self.record = self.run.record()
        self.planner_inputs = self.record.planner_inputs(self.config)
        self.train_rows, self.eval_rows = Examples(self.run.data, "train"), Examples(self.run.data, "eval")
        trust = self.config.model.trust_remote_code
        self.tokenizer = AutoTokenizer.from_pretrained(self.run.tokenizer, trust_remote_code=trust)

    @property
    def device_name(self) -> str:
        """Enough to find this rank's device in a rack."""
        name = "the CPU" if self.device.type == "cpu" else "the GPU"
        if self.device.type == "cuda" and self.plan.strategy != "device_map":
            gpu = torch.cuda.get_device_properties(self.device)
            name = f"{gpu.name}, GPU-{gpu.uuid},"
        return f"rank {self.rank} ({name} of {socket.gethostname()})"

    def local_rows(self, examples: Examples, rows: Iterable[int]) -> list[int]:
        """This rank's share of `rows`. They are dealt out by length, so that ranks finish together."""
        return sorted(rows, key=lambda row: -examples.lengths[row])[self.rank :: self.world]

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in order of rank."""
        values = [value] * self.world
        if self.world > 1:
            with self.heartbeat.waiting():
                dist.all_gather_object(values, value, self.host_group)
        return values

    gather = all_gather  # its name in 0.1.0

    def event(self, event: str, **fields: Any) -> None:
        """Adds an event to the run's history. Only the first rank's counts."""
        if self.rank == 0:
            with self._events_lock:  # The thread that saves has events too.
                self.run.log_event(event, **fields)
        log.info("%s %s", event, "" if "plan" in fields else fields)
