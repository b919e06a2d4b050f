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
from ftlaunch.training.context import Context

WINDOW_STEPS, WINDOWS_IN_A_ROW = 10, 2
SLOWER = 1.3
NOTICEABLE_SHARE, NOTICEABLE_SECONDS = 0.05, 0.5
"""The least delay that is worth a word, of a window's time."""


def straggler(seconds: Sequence[float], tokens: Sequence[int], elapsed: float) -> tuple[int, float] | None:
    """The slowest rank and how many times slower it is, unless it merely had more to do."""
    rank = max(range(len(seconds)), key=seconds.__getitem__)
    others = [each for each in range(len(seconds)) if each != rank and tokens[each] and seconds[each]]
    if not (others and tokens[rank]):
        return None
    usual = statistics.median(seconds[each] for each in others)
    usual_pace = statistics.median(seconds[each] / tokens[each] for each in others)
    slower = min(seconds[rank] / usual, seconds[rank] / tokens[rank] / usual_pace)
    is_noticeable = seconds[rank] - usual > max(NOTICEABLE_SECONDS, NOTICEABLE_SHARE * elapsed)
    return (rank, slower) if slower > SLOWER and is_noticeable else None


class StragglerWatch:
    def __init__(self, context: Context, trainer: Any) -> None:
        self._context, self._is_timing = context, False
        self._spans: list[tuple[Any, Any]] = []
        self._tokens, self._began = 0, time.monotonic()
        self._slowest: list[int | None] = []
        self._named: set[int] = set()
        # These follow FSDP's own hooks, which wait for other ranks' shards. They would break a compiled graph.
        for block in internals.blocks(trainer.model) if context.world > 1 and not trainer.args.torch_compile else []:
            block.register_forward_pre_hook(self._enter)
            block.register_forward_hook(self._leave)

    @contextmanager
    def timing(self, tokens: int) -> Iterator[None]:
        """Around a forward pass. Only training's are timed."""
        self._is_timing = torch.is_grad_enabled()
        self._tokens += tokens * self._is_timing
        yield
        self._is_timing = False

    def after_step(self, step: int) -> None:
        context = self._context
        if context.world == 1 or step % WINDOW_STEPS:
            return
        seconds, tokens = zip(*context.all_gather((sum(map(_seconds, self._spans)), self._tokens)), strict=True)
        found = context.all_gather(straggler(seconds, tokens, time.monotonic() - self._began))[0]
        self._spans, self._tokens, self._began = [], 0, time.monotonic()
        self._slowest = [*self._slowest, found[0] if found else None][-WINDOWS_IN_A_ROW:]
        if found and self._slowest == [found[0]] * WINDOWS_IN_A_ROW and found[0] not in self._named:
            self._named.add(found[0])
            self._warn(step, *found)

    def _warn(self, step: int, rank: int, slower: float) -> None:
        context, reasons = self._context, []
        if context.rank == rank and context.device.type == "cuda":
            reasons = throttle_reasons(f"GPU-{torch.cuda.get_device_properties(context.device).uuid}")
        device, reasons = context.all_gather((context.device_name, reasons))[rank]
        message = f"{device} takes {slower:.1f} times as long as the other ranks, which wait for it"
        message += f"; NVML says that it is slowed by {' and '.join(reasons)}" if reasons else ""
        fix = "check its cooling and power, or leave it out" if reasons else "see what else runs on it and its host"
        context.event("warning", code="straggler", message=message, fix=fix, step=step, rank=rank, throttled=reasons)

    def _now(self) -> Any:
        if self._context.device.type != "cuda":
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
