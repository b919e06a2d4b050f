"""Injects the faults of `recovery.drill`, on the last rank."""

import faulthandler
import os
import time
from typing import Any

import psutil
import torch

from ftlaunch.config.drill import MESSAGES, parse_drills
from ftlaunch.model import internals, tensors
from ftlaunch.training.context import Context

LEAK_BYTES = 2**25
WRONG_FACTOR = 1000
STRAGGLING_SECONDS = 0.1


class Faults:
    def __init__(self, context: Context, model: Any) -> None:
        self._drills = parse_drills(context.config.recovery.drill) if context.rank == context.world - 1 else []
        self._fired = context.run.logs / "drills"
        self._device, self._model = context.device, model
        self._climbs = False
        self._leaked: list[torch.Tensor] = []

    def _due(self, step: int, in_save: bool) -> str | None:
        for drill in self._drills:
            is_now = step >= drill.step if in_save else step == drill.step
            if is_now and in_save == (drill.fault == "crash_in_save"):
                self._fired.mkdir(parents=True, exist_ok=True)
                for time_fired in range(drill.times):
                    if not (marker := self._fired / f"{drill.fault}@{drill.step}-{time_fired}").exists():
                        marker.touch()
                        return drill.fault
        return None

    def in_backward(self, step: int, loss: torch.Tensor, is_first: bool) -> torch.Tensor:
        """Injects the fault that is due in the first pass of this try of a step."""
        fault = self._due(step, in_save=False) if is_first else None
        self._climbs |= fault == "diverged"
        if self._climbs or fault == "silent_corruption":
            loss.register_hook(lambda gradient: gradient * (-WRONG_FACTOR if self._climbs else WRONG_FACTOR))
        if fault in ("flipped_bit", "diverging_replica"):
            self._flip_bit(trainable=fault == "diverging_replica")
        if fault == "straggler":
            block = internals.blocks(self._model)[0]
            block.register_forward_hook(lambda *_: time.sleep(STRAGGLING_SECONDS), prepend=True)
        if fault == "leak" or self._leaked:
            self._leaked.append(torch.ones(LEAK_BYTES, dtype=torch.uint8, device=self._device))
        if fault == "nonfinite":
            return loss * float("nan")
        if fault == "crash":
            faulthandler._sigsegv()  # type: ignore[attr-defined]
        if fault == "hang":
            time.sleep(10**6)
        if fault in MESSAGES:

            def fail(_gradient: Any) -> None:
                raise RuntimeError(f"{MESSAGES[fault]} (recovery.drill)")

            loss.register_hook(fail)
        return loss

    def _flip_bit(self, trainable: bool) -> None:
        weights = [weight for weight in self._model.parameters() if weight.requires_grad == trainable]
        for weight in weights[-1:]:
            byte = tensors.local(weight.data).flatten().view(torch.uint8)[1]
            byte.fill_(int(byte) ^ 64)

    def in_save(self, step: int) -> None:
        if self._due(step, in_save=True):
            psutil.Process(os.getpid()).kill()
