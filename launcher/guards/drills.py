"""Injects the faults of `recovery.drill`, on the last rank. It is the one hook that is meant to do harm."""

import faulthandler
import time
from typing import Any

import psutil
import torch

from ftlaunch.config.drill import MESSAGES, parse_drills
from ftlaunch.model import internals, tensors
from ftlaunch.training.hooks import MicroBatch, Runner, StepHook
from ftlaunch.training.recipe import Recipe

LEAK_BYTES = 2**25
WRONG_FACTOR = 1000
STRAGGLING_SECONDS = 0.1


class Drills(StepHook):
    """Fires each drill as often as it asks for, over all attempts: a file in `logs/drills` marks each time."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._drills = parse_drills(self.context.config.recovery.drill)
        self._markers = self.context.run.logs / "drills"
        self._is_diverging = False
        self._leaked: list[torch.Tensor] = []

    @classmethod
    def applies_to(cls, recipe: Recipe) -> bool:
        context = recipe.context
        return bool(context.config.recovery.drill) and context.rank == context.world - 1

    def before_backward(self, micro_batch: MicroBatch, loss: torch.Tensor) -> torch.Tensor:
        """Injects the fault that is due, in the first pass of a step. A leak and a divergence go on from there."""
        is_first = micro_batch.number == 0 and not micro_batch.is_replay
        fault = self._fire(micro_batch.step, in_save=False) if is_first else None
        if fault == "diverged":
            self._is_diverging = True
        if self._is_diverging:
            loss.register_hook(lambda gradient: gradient * -WRONG_FACTOR)
        if fault == "leak" or self._leaked:
            self._leaked.append(torch.ones(LEAK_BYTES, dtype=torch.uint8, device=self.context.device))

        if fault == "silent_corruption":
            loss.register_hook(lambda gradient: gradient * WRONG_FACTOR)
        elif fault in ("flipped_bit", "diverging_replica"):
            self._flip_bit(trainable=fault == "diverging_replica")
        elif fault == "straggler":
            block = internals.blocks(self.recipe.model)[0]
            block.register_forward_hook(lambda *_: time.sleep(STRAGGLING_SECONDS), prepend=True)
        elif fault == "nonfinite":
            return loss * float("nan")
        elif fault == "crash":
            faulthandler._sigsegv()  # type: ignore[attr-defined]
        elif fault == "hang":
            time.sleep(10**6)
        elif fault in MESSAGES:

            def fail(_gradient: Any) -> None:
                raise RuntimeError(f"{MESSAGES[fault]} (recovery.drill)")

            loss.register_hook(fail)
        return loss

    def during_save(self, step: int) -> None:
        if self._fire(step, in_save=True):
            psutil.Process().kill()

    def _fire(self, step: int, in_save: bool) -> str | None:
        """Returns the fault that is due now, and marks it as fired."""
        for drill in self._drills:
            is_now = step >= drill.step if in_save else step == drill.step
            if not is_now or in_save != (drill.fault == "crash_in_save"):
                continue
            self._markers.mkdir(parents=True, exist_ok=True)
            for count in range(drill.times):
                marker = self._markers / f"{drill.fault}@{drill.step}-{count}"
                if not marker.exists():
                    marker.touch()
                    return drill.fault
        return None

    def _flip_bit(self, trainable: bool) -> None:
        """Flips one bit of the last weight that is trainable, or of the last that is frozen."""
        weights = [weight for weight in self.recipe.model.parameters() if weight.requires_grad == trainable]
        if weights:
            byte = tensors.local(weights[-1].data).flatten().view(torch.uint8)[1]
            byte.fill_(int(byte) ^ 64)
