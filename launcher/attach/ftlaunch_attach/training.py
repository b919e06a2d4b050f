"""One training of the command, as its supervisor knows it. Nothing here depends on the trainer's library."""

from __future__ import annotations

import faulthandler
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .link import REFUSED, STOPPED, Link
from .ranks import Ranks
from .weights import checksums, digest_of_changes

OWN_FOLDER = "ftlaunch"
"""In a checkpoint: what the trainer's own files leave out."""


class NonFiniteError(ArithmeticError):
    pass


class Findings(list[dict[str, str]]):
    def error(self, code: str, message: str, fix: str) -> None:
        self.append({"level": "error", "code": code, "message": message, "fix": fix})

    def warning(self, code: str, message: str, fix: str) -> None:
        self.append({"level": "warning", "code": code, "message": message, "fix": fix})


@dataclass
class Description:
    """What the first rank finds out before a training begins."""

    identity: dict[str, str]
    output_dir: str
    findings: Findings = field(default_factory=Findings)
    notes: list[str] = field(default_factory=list)
    generates: bool = False
    """It samples its own rows, so its loss says nothing about the model."""
    loss_shows_result: bool = False
    """Its rows are shuffled and its last weights are kept, so the first and the last losses can be compared."""
    loader_draws: bool = True
    """Loading a batch may draw random numbers."""


class Training:
    def __init__(self, ranks: Ranks, describe: Callable[[], Description]) -> None:
        """Asks the supervisor which training this is, and where it goes on from. A refusal ends the process."""
        self.link = Link()
        self.ranks = ranks
        answer = ranks.broadcast(self._ask(describe()) if ranks.is_first else None)
        if answer["is_refused"]:
            sys.exit(REFUSED)
        self._number: int = answer["training"]
        self.checkpoint = Path(answer["checkpoint"]) if answer["checkpoint"] else None
        self.is_finished: bool = answer["is_finished"]
        self.micro_batch_limit: int = answer["micro_batch_size"]
        self.loader_draws: bool = answer["loader_draws"]
        self._first_step = 0
        self._saved_step = 0
        self._step_began = time.perf_counter()

    def _ask(self, description: Description) -> dict[str, Any]:
        nodes = self.link.orders["nodes"]
        if self.ranks.count < nodes * int(os.environ.get("LOCAL_WORLD_SIZE", "1")) and nodes > 1:
            message = f"the job has {nodes} nodes, but the script trains in {self.ranks.count} process(es) on its own"
            fix = "start it with torchrun, and leave out --standalone, --nnodes and --node-rank"
            description.findings.error("allocation", message, fix)
        answer = self.link.ask("training", pid=os.getpid(), **vars(description))
        return answer | {"loader_draws": description.loader_draws}

    def send(self, kind: str, **fields: Any) -> None:
        if self.ranks.is_first:
            self.link.send(kind, training=self._number, **fields)

    def confirm(self, kind: str, **fields: Any) -> None:
        """Sends a message on which the supervisor may refuse to go on. That ends the process."""
        answer = self.link.ask(kind, training=self._number, **fields) if self.ranks.is_first else None
        if self.ranks.broadcast(answer)["is_refused"]:
            sys.exit(REFUSED)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Takes the stop signals, and tells the supervisor when the training is over, for whatever reason."""
        try:
            with self._taking_signals():
                yield
        finally:
            self.link.stop_beating()
            self.send("left")

    def begin(self, step: int, total_steps: int | None, micro_batch_size: int = 0) -> None:
        """Reports the training's length, which may be refused. A `micro_batch_size` of 0 cannot be lowered."""
        self.confirm("begun", step=step, total_steps=total_steps, micro_batch_size=micro_batch_size)
        self._first_step = self._saved_step = self.link.step = step
        self.link.beat("WARMING_UP")

    def begin_step(self, step: int) -> None:
        self.link.step = step
        self._step_began = time.perf_counter()
        self.link.beat("WARMING_UP" if step == self._first_step + 1 else "TRAINING")

    def end_step(self, step: int, *, loss: float, grad_norm: float | None, lr: float, tokens: int) -> None:
        loss, mean_tokens = self.ranks.mean(loss, tokens)
        figures = {"loss": loss, "grad_norm": grad_norm, "lr": lr}
        self.send(
            "step",
            step=step,
            **{name: value for name, value in figures.items() if value is not None and math.isfinite(value)},
            tokens=round(mean_tokens * self.ranks.count),
            seconds=round(time.perf_counter() - self._step_began, 5),
            memory=_memory(self.ranks.device),
        )
        self.link.beat("EVALUATING")

    def check_gradient(self, norm: float | None, scaler: Any) -> None:
        """Raises before a NaN reaches the weights. Under fp16's loss scaler, an overflow only skips its step."""
        if not math.isfinite(norm or 0) and not (scaler and scaler.get_scale() >= 1):
            raise NonFiniteError(f"the gradient's norm is {norm} at step {self.link.step}")

    def save_or_stop_if_due(self, step: int, write: Callable[[Path], Path], *, is_wanted: bool = False) -> None:
        every = self.link.orders["every_steps"]
        if every:
            is_due = step // every > self._saved_step // every
        else:
            is_due = self.link.has(f"save-{self._number}-{self._saved_step}")
        must_save, must_stop = self.ranks.mean(is_due or is_wanted, self.link.has("stop"))
        if (must_save or must_stop) and step > self._saved_step:
            self.save(step, write)
        if must_stop:
            self.send("stopped")
            self.ranks.barrier()
            sys.exit(STOPPED)  # Returning would let the script save its unfinished model as the result.

    def save(self, step: int, write: Callable[[Path], Path], *, is_finished: bool = False) -> None:
        """Has every rank `write` into a new folder and return the checkpoint's. The supervisor seals that."""
        began = time.perf_counter()
        self.link.beat("SAVING")
        staging = Path(self.link.orders["checkpoints"]) / f".writing-script-{self._number}-{step}-{is_finished:d}"
        folder = staging / "checkpoint"
        folder.mkdir(parents=True, exist_ok=True)
        written = write(folder)
        self.ranks.barrier()
        seconds = round(time.perf_counter() - began, 4)
        self.send("saved", step=step, staging=str(staging), folder=str(written), seconds=seconds, last=is_finished)
        self._saved_step = step
        self.checkpoint = self.checkpoint or written

    @contextmanager
    def ending(self, model: Any) -> Iterator[None]:
        """Surrounds the callbacks of the training's end, which a restart runs again.

        If they then set other weights than before, the process ends, so the script cannot save those.
        """
        before = checksums(model)
        yield
        self.confirm("ended", weights=digest_of_changes(before, checksums(model)))

    def write_extras(self, checkpoint: Path, extras: dict[str, Any]) -> None:
        (checkpoint / OWN_FOLDER).mkdir(parents=True, exist_ok=True)
        torch.save(extras, checkpoint / OWN_FOLDER / f"rank-{self.ranks.index}.pt")

    def read_extras(self) -> dict[str, Any]:
        """Returns what this rank stored beside the checkpoint. A rank that is new takes the first one's."""
        if not self.checkpoint:
            return {}
        for index in (self.ranks.index, 0):
            file = self.checkpoint / OWN_FOLDER / f"rank-{index}.pt"
            if file.exists():
                return dict(torch.load(file, map_location=_on(self.ranks.device), weights_only=True))
        return {}

    @contextmanager
    def _taking_signals(self) -> Iterator[None]:
        """A scheduler signals every process of a job. Where the script has no handler, that asks for a checkpoint."""
        if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
            yield
            return
        faulthandler.register(signal.SIGUSR2, file=sys.__stderr__ or 2, all_threads=True)
        handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGUSR1)}
        taken = {number: handler for number, handler in handlers.items() if not _is_the_scripts(handler)}
        for number in taken:
            signal.signal(number, lambda *_: (self.link.folder / "stop").touch())
        try:
            yield
        finally:
            for number, handler in taken.items():
                signal.signal(number, handler)


def _is_the_scripts(handler: Any) -> bool:
    """Lightning's own handlers exit with 0, or requeue the job, without a checkpoint of ours."""
    return handler != signal.SIG_DFL and "lightning" not in getattr(handler, "__module__", "")


def _on(device: torch.device) -> Callable[[Any, str], Any]:
    """Returns a `map_location` that keeps on the CPU what was there, and puts the rest on this rank's device."""
    return lambda storage, saved_on: (
        storage.cuda(device.index) if saved_on.startswith("cuda") and device.type == "cuda" else storage
    )


def _memory(device: torch.device) -> dict[str, int]:
    """The script's own counters of its peak are only read, never reset."""
    if device.type != "cuda":
        return {}
    held = torch.cuda.memory_allocated(device)
    peak = torch.cuda.max_memory_allocated(device)
    limit = torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0]
    return {"held": held, "peak": peak, "limit": limit}
