"""Names the rank that holds the others up.

Ranks wait for each other, so their steps all take equally long. The time inside the model's blocks is a rank's own.
"""

import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from ftlaunch.hardware.nvml import throttle_reasons
from ftlaunch.model import internals
from ftlaunch.training.hooks import MicroBatch, Runner, StepHook
from ftlaunch.training.recipe import Recipe, StepResult

WINDOW_STEPS = 10
WINDOWS_IN_A_ROW = 2
SLOWER = 1.3
NOTICEABLE_SHARE = 0.05
NOTICEABLE_SECONDS = 0.5
"""The least delay that is worth a word, of a window's time."""


def straggler(seconds: Sequence[float], tokens: Sequence[int], elapsed: float) -> tuple[int, float] | None:
    """Returns the slowest rank and how many times slower it is, unless it merely had more to do."""
    rank = max(range(len(seconds)), key=seconds.__getitem__)
    others = [each for each in range(len(seconds)) if each != rank and tokens[each] and seconds[each]]
    if not (others and tokens[rank]):
        return None
    usual = statistics.median(seconds[each] for each in others)
    usual_pace = statistics.median(seconds[each] / tokens[each] for each in others)
    slower = min(seconds[rank] / usual, seconds[rank] / tokens[rank] / usual_pace)
    is_noticeable = seconds[rank] - usual > max(NOTICEABLE_SECONDS, NOTICEABLE_SHARE * elapsed)
    return (rank, slower) if slower > SLOWER and is_noticeable else None


class StragglerWatch(StepHook):
    """Times each rank's forward passes, and warns once of a rank that stays slower than the others."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._is_timing = False
        self._spans: list[tuple[Any, Any]] = []
        self._tokens = 0
        self._began = time.monotonic()
        self._slowest: list[int | None] = []
        self._named: set[int] = set()
        # These follow FSDP's own hooks, which wait for other ranks' shards.
        for block in internals.blocks(self.recipe.model):
            block.register_forward_pre_hook(self._enter)
            block.register_forward_hook(self._leave)

    @classmethod
    def applies_to(cls, recipe: Recipe) -> bool:
        return recipe.context.world > 1 and not recipe.args.torch_compile  # Its hooks would break a compiled graph.

    @contextmanager
    def around_forward(self, micro_batch: MicroBatch) -> Iterator[None]:
        self._is_timing = True
        self._tokens += micro_batch.tokens
        yield
        self._is_timing = False

    def after_step(self, step: int, result: StepResult) -> None:
        if step % WINDOW_STEPS:
            return
        own = (sum(map(_seconds, self._spans)), self._tokens)
        seconds, tokens = zip(*self.context.all_gather(own), strict=True)
        found = self.context.all_gather(straggler(seconds, tokens, time.monotonic() - self._began))[0]
        self._spans = []
        self._tokens = 0
        self._began = time.monotonic()

        rank, slower = found or (None, 0.0)
        self._slowest = [*self._slowest, rank][-WINDOWS_IN_A_ROW:]
        if rank is not None and self._slowest == [rank] * WINDOWS_IN_A_ROW and rank not in self._named:
            self._named.add(rank)
            self._warn(step, rank, slower)

    def _warn(self, step: int, rank: int, slower: float) -> None:
        context = self.context
        reasons = []
        if context.rank == rank and context.device.type == "cuda":
            reasons = throttle_reasons(f"GPU-{torch.cuda.get_device_properties(context.device).uuid}")
        device, reasons = context.all_gather((context.device_name, reasons))[rank]
        message = f"{device} takes {slower:.1f} times as long as the other ranks, which wait for it"
        message += f"; NVML says that it is slowed by {' and '.join(reasons)}" if reasons else ""
        fix = "check its cooling and power, or leave it out" if reasons else "see what else runs on it and its host"
        context.event("warning", code="straggler", message=message, fix=fix, step=step, rank=rank, throttled=reasons)

    def _now(self) -> Any:
        if self.context.device.type != "cuda":
            return time.perf_counter()
        return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))

    def _enter(self, *_: Any) -> None:
        self._entered = self._now() if self._is_timing else None

    def _leave(self, *_: Any) -> None:
        if self._entered is not None:
            self._spans.append((self._entered, self._now()))


def _seconds(span: tuple[Any, Any]) -> float:
    began, ended = span
    return float(ended - began if isinstance(began, float) else began.elapsed_time(ended) / 1000)
