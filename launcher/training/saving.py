"""Writes and restores checkpoints."""

import math
import time
import warnings
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil
from torch import Tensor

from ftlaunch.common.serialization import from_json
from ftlaunch.common.system import own_memory_limit
from ftlaunch.hardware.host import available_memory
from ftlaunch.model import internals, tensors
from ftlaunch.model.tensor_files import PIECE_BYTES, host_block, host_copy, size_of, write_file
from ftlaunch.planning.saving import steps_between_checkpoints
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.run import checkpoints
from ftlaunch.run.clock import Clock
from ftlaunch.training.step_runner import StepRunner

SLOW_WRITE_SECONDS = 2.0
READYING_SECONDS = 10.0
SPARE_MEMORY = 1.25


@dataclass
class TrainingState:
    """`state.json`. The step is the data position and the random state too: both are functions of it and the seed."""

    step: int = 0
    scheduler_steps: int = 0
    """Fewer than `step` when fp16 has skipped some."""
    scaler: dict[str, Any] | None = None
    optimizer: dict[str, Any] = field(default_factory=dict)
    evaluated_step: int | None = None
    best_step: int | None = None
    best_loss: float | None = None
    evaluations_since_best: int = 0
    recent: dict[str, Any] = field(default_factory=dict)
    """Each guard's `state_dict`, so that a restart judges each step as the first attempt would have."""
    sound_step: int | None = None
    """While the loss is out of its range: the last step before that."""


class Saver:
    """A thread writes each checkpoint, one at a time: from a copy while training goes on, or else while it waits."""

    def __init__(self, runner: StepRunner) -> None:
        self._trainer = runner.trainer
        self._context = runner.context
        self._hooks = runner.hooks
        self._clock = Clock(time.monotonic())
        self.state = TrainingState()
        self._saved_step = self._context.job.from_step
        self._thread = ThreadPoolExecutor(1, "saving")
        self._writing: Future[None] | None = None
        self._size: int | None = None
        self._block: Future[Tensor] | None = None
        """Memory for the next copy, which the thread takes ahead of time."""
        self._pieces_written = 0
        self._write_seconds = 0.0

    def is_due(self, step: int) -> bool:
        """Says whether a checkpoint is due. Every rank must call it.

        It also raises what went wrong in the background, and takes the memory for the next copy in good time.
        """
        if self._writing and self._writing.done():
            self._join()
        context = self._context
        now = time.monotonic()
        if every := context.config.checkpoint.every_steps:
            is_due = step // every > self._saved_step // every
            is_near = (step // every + 1) * every < context.record.total_steps
        else:
            # The first rank's write is the last to end, so its clock speaks for all.
            is_due = context.rank == 0 and not self._writing and self._clock.is_due(now)
            is_due |= step - self._saved_step >= (steps_between_checkpoints(context.config) or math.inf)
            is_near = self._clock.is_due(now + READYING_SECONDS)
        if step and self._size is None:  # The optimizer has its state by now.
            self._size = size_of(self._share()[0])
        is_idle = not (is_due or self._writing or self._block)
        if self._size and is_near and is_idle and self._is_worth_a_copy(self._size):
            self._block = self._thread.submit(host_block, self._size)
        return is_due

    def save(self, step: int, *, in_background: bool = False) -> None:
        """Returns once the checkpoint is whole; or, `in_background` and where memory allows, once it is copied."""
        heartbeat = self._context.heartbeat
        phase = self._context.heartbeat.phase
        if step == self._saved_step and in_background:
            return
        heartbeat.beat(Phase.SAVING)
        self._join()
        began = time.monotonic()
        is_new = step != self._saved_step
        is_copied = is_new and self._start_writing(step, in_background)
        if not is_copied:
            self._join()
        self._context.all_gather(None)
        if is_new:
            self._saved_step = step
            self._clock.note_save(began, time.monotonic())
        if phase == Phase.EVALUATING:  # It goes on, under its own time limit.
            heartbeat.beat(phase)

    def wait(self) -> None:
        """Returns, on every rank, once no checkpoint is being written."""
        self.save(self._saved_step)

    def _share(self) -> tuple[dict[str, Tensor], tensors.Tree]:
        internals.reshard(self._trainer.model)
        return tensors.share_of_rank(self._trainer.model, self._trainer.optimizer.optimizer, self._context.rank)

    def _start_writing(self, step: int, may_copy: bool) -> bool:
        """Hands this rank's tensors to the thread. Says whether they are a copy, so that training may go on."""
        trainer = self._trainer
        began = time.monotonic()
        share, scalars = self._share()
        scaler = trainer.accelerator.scaler
        self.state.step = step
        self.state.optimizer = scalars
        self.state.scheduler_steps = trainer.lr_scheduler.last_epoch
        self.state.scaler = scaler.state_dict() if scaler else None
        block = self._block
        self._block = None
        self._size = size_of(share)
        is_copied = may_copy and (bool(block) or self._is_worth_a_copy(self._size))
        share = host_copy(share, block.result() if block else None) if is_copied else share
        copy_seconds = time.monotonic() - began if is_copied else None
        self._writing = self._thread.submit(self._write, share, asdict(self.state), began, copy_seconds)
        return is_copied

    def _is_worth_a_copy(self, size: int) -> bool:
        """Says whether to write from a copy: the checkpoint is large or the disk slow, and memory is still free."""
        if not self._context.plan.background_saves:
            return False
        room = available_memory() / self._context.mesh.checkpoint_writers_on_node()
        if limit := own_memory_limit():
            room = min(room, limit - psutil.Process().memory_info().data)
        return (size > PIECE_BYTES or self._write_seconds > SLOW_WRITE_SECONDS) and size * SPARE_MEMORY < room

    def _write(self, share: dict[str, Tensor], state: dict[str, Any], began: float, copy_seconds: float | None) -> None:
        context = self._context
        step = state["step"]
        root = context.run.checkpoints
        name = f"rank-{context.rank:05d}.safetensors"
        staging = checkpoints.staging_dir(root, step)
        staging.mkdir(parents=True, exist_ok=True)
        tensors.require_finite(share)
        sealed = {name: write_file(staging / name, share, self._count_piece)} if share else {}
        share.clear()
        for hook in self._hooks:
            hook.during_save(step)
        if context.rank:
            checkpoints.hand_in(staging, context.rank, sealed)
        else:
            checkpoints.commit(root, step, state, sealed | checkpoints.collect(staging, context.world - 1))
            seconds = round(time.monotonic() - began, 4)
            context.event("checkpoint", step=step, seconds=seconds, blocked_seconds=round(copy_seconds or seconds, 4))
            checkpoints.prune(root, context.config.checkpoint.keep)
        self._write_seconds = time.monotonic() - began

    def _count_piece(self) -> None:
        self._pieces_written += 1

    def _join(self) -> None:
        """Waits for this rank's write. Each piece that reaches the disk is a heartbeat."""
        writing = self._writing
        self._writing = None
        seen = self._pieces_written
        if not writing:
            return
        while wait([writing], timeout=1).not_done:
            if seen != self._pieces_written:
                seen = self._pieces_written
                self._context.heartbeat.beat()
        writing.result()

    def restore(self, step: int) -> None:
        """Loads a checkpoint's weights, optimizer, scaler and schedule."""
        trainer = self._trainer
        root = self._context.run.checkpoints
        self.state = from_json(TrainingState, checkpoints.read_state(root, step))
        optimizer = trainer.optimizer.optimizer
        tensors.read_tensors(checkpoints.folder_of(root, step), trainer.model, optimizer, self.state.optimizer)
        if trainer.accelerator.scaler and self.state.scaler:
            trainer.accelerator.scaler.load_state_dict(self.state.scaler)
        # Replayed, not loaded, so that a run that was made longer follows its new schedule.
        with warnings.catch_warnings(action="ignore"):
            for _ in range(self.state.scheduler_steps):
                trainer.lr_scheduler.step()
        trainer.state.global_step = step

    def restore_best(self) -> None:
        """Loads the weights of the best evaluation, if its checkpoint is whole."""
        context = self._context
        best = self.state.best_step
        if best is None or best == self._saved_step:
            return
        self.wait()
        if context.all_gather(context.rank == 0 and checkpoints.verify_checkpoint(context.run.checkpoints, best))[0]:
            context.event(
                "warning", code="checkpoint_damaged", message="the best checkpoint is damaged; keeping the last"
            )
            return
        internals.reshard(self._trainer.model)
        tensors.read_tensors(checkpoints.folder_of(context.run.checkpoints, best), self._trainer.model)
        context.event("note", message=f"keeping the weights of step {best}, the best evaluation", best_step=best)
