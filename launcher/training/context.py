"""What a recipe can see of its run: settings, data, its rank and the history."""

import logging
import socket
import threading
from collections.abc import Iterable
from typing import Any, Final, TypeVar

import torch
from transformers import AutoTokenizer

from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Examples
from ftlaunch.findings import Finding
from ftlaunch.parallel.mesh import mesh_type
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run.job import Job
from ftlaunch.run.lr_search import peak_lr

T = TypeVar("T")
log = logging.getLogger(__name__)


class Context:
    """One worker's view of its run.

    Attributes:
        config: The run's settings.
        plan: How the run is computed, as the attempt began. `Recipe.plan` also follows what running out of memory
            has changed since.
        record: What the checks before training established: the model's shape, the vocabulary, the total steps.
        run: The run folder.
        lr: The peak learning rate, as a number also under `train.lr=auto`.
        mesh: The ranks. `rank` is this one's number, `world` their count, and `device` this one's device.
        train_rows: The training split, as tokens.
        eval_rows: The held-out split, which may be empty.
        tokenizer: The one that made those tokens.
        heartbeat: Tells the supervisor's watchdog that this worker is alive, and what it is doing.
    """

    def __init__(self, job: Job, heartbeat: HeartbeatWriter) -> None:
        self.job = job
        self.heartbeat = heartbeat
        self.config = job.config
        self.plan: Final = job.plan
        self.mesh = mesh_type(job.plan)(job.plan, job.rank, job.local_rank, job.local_processes, heartbeat)
        self.rank = self.mesh.rank
        self.world = self.mesh.world
        self.device = self.mesh.device
        self.run = job.run
        self.record = self.run.record()
        self.lr = peak_lr(self.run, self.config)
        self.planner_inputs = self.record.planner_inputs(self.config)
        self.train_rows = Examples(self.run.data, "train")
        self.eval_rows = Examples(self.run.data, "eval")
        trust = self.config.model.trust_remote_code
        self.tokenizer = AutoTokenizer.from_pretrained(self.run.tokenizer, trust_remote_code=trust)
        self._events_lock = threading.Lock()

    @property
    def device_name(self) -> str:
        """Names this rank's device well enough to find it in a rack."""
        name = "the CPU" if self.device.type == "cpu" else "the GPU"
        if self.device.type == "cuda" and self.plan.strategy != "device_map":
            gpu = torch.cuda.get_device_properties(self.device)
            name = f"{gpu.name}, GPU-{gpu.uuid},"
        return f"rank {self.rank} ({name} of {socket.gethostname()})"

    def rows_of_step(self, step: int) -> list[int]:
        """Returns the training examples of a step, on all ranks together."""
        return rows_of_step(self.config, len(self.train_rows), step, self.record.data.order)

    def local_rows(self, examples: Examples, rows: Iterable[int]) -> list[int]:
        """Returns this rank's share of `rows`. They are dealt out by length, so that ranks finish together."""
        return sorted(rows, key=lambda row: -examples.lengths[row])[self.mesh.data_rank :: self.mesh.data_world]

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in order of rank. Every rank must call it."""
        return self.mesh.all_gather(value)

    def event(self, event: str, **fields: Any) -> None:
        """Adds an event to the run's history. Only the first rank's counts."""
        if self.rank == 0:
            with self._events_lock:  # The thread that saves has events too.
                self.run.log_event(event, **fields)
        log.info("%s %s", event, "" if "plan" in fields else fields)

    def warn(self, step: int, finding: Finding) -> None:
        """Adds a warning about a step to the run's history, from where the terminal and the report show it.

        A step that is repeated after a restart does not repeat its warnings.
        """
        earlier = self.run.events("warning") if self.rank == 0 else []
        if any((each.get("step"), each.get("message")) == (step, finding.message) for each in earlier):
            return
        self.event("warning", code=finding.code, message=finding.message, fix=finding.fix, step=step)
