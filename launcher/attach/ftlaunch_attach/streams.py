"""Follows a Trainer through a data set that has no length."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch

from .training import Training


class Stream:
    def __init__(self, training: Training, trainer: Any) -> None:
        self._training = training
        self._trainer = trainer
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._batches = 0
        self._token_sum: Any = 0

    def add(self, batch: Any) -> None:
        self._batches += 1
        if isinstance(batch, Mapping) and torch.is_tensor(batch.get("input_ids")):
            self._token_sum = self._token_sum + batch["input_ids"].sum()

    def state(self) -> dict[str, int]:
        return {
            "epoch": int(self._trainer.state.epoch or 0),
            "batches": self._batches,
            "token_sum": int(self._token_sum),
            "ranks": self._training.ranks.count,
            "accumulation": self._trainer.args.gradient_accumulation_steps,
        }

    def find_place(self, saved: dict[str, int], original: Callable[..., Any], *more: Any, **options: Any) -> Any:
        """Returns the epoch and the batches to pass over. The Trainer assumes that a stream never runs out."""
        original(*more, **options)
        args = self._trainer.args
        batches = saved["batches"] * args.gradient_accumulation_steps // saved["accumulation"]
        return saved["epoch"], 0 if args.ignore_data_skip else batches

    def compare(self, saved: dict[str, int]) -> None:
        """Tells the supervisor if the epoch's batches, read again in the same way, hold other tokens than before."""
        now = self.state()
        is_comparable = all(now[name] == saved[name] for name in ("ranks", "accumulation"))
        is_comparable &= not saved["epoch"] or hasattr(self._trainer, "_init_training_state")
        if self._training.ranks.mean(is_comparable and now["token_sum"] != saved["token_sum"])[0]:
            self._training.confirm("stream_changed")
