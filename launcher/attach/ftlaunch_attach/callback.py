"""Watches a Trainer's steps: heartbeats, events, NaN, checkpoints and stops."""

from __future__ import annotations

import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from transformers import TrainerCallback

from .link import STOPPED, Link
from .saving import save


class NonFiniteError(ArithmeticError):
    pass


class Supervised(TrainerCallback):  # type: ignore[misc]
    def __init__(self, link: Link, trainer: Any) -> None:
        self._link, self._trainer = link, trainer
        self._loss: Any = 0.0
        self._norm: Any = None
        self._tokens: Any = 0
        self._began = time.perf_counter()
        self._first_step = self._saved_step = 0
        self._is_saved_late = False

    @contextmanager
    def attached(self) -> Iterator[None]:
        """A callback sees neither a step's loss and norm, nor the moment after its evaluation."""
        trainer = self._trainer
        with ExitStack() as stack:
            for owner, name, around in (
                (trainer, "training_step", self._training_step),
                (trainer, "_maybe_log_save_evaluate", self._after_step),
                (trainer.accelerator, "clip_grad_norm_", self._clip),
            ):
                original = getattr(owner, name)
                stack.enter_context(patch.object(owner, name, wraps(original)(partial(around, original))))
            trainer.add_callback(self)
            stack.callback(trainer.remove_callback, self)
            stack.callback(self._link.stop_beating)
            yield

    def on_train_begin(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        self._first_step = self._saved_step = self._link.step = state.global_step
        self._link.send("begun", total_steps=state.max_steps, step=state.global_step)
        self._link.beat("WARMING_UP")

    def on_step_begin(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        self._link.step, self._began = state.global_step + 1, time.perf_counter()
        self._link.beat("WARMING_UP" if state.global_step == self._first_step else "TRAINING")

    def on_pre_optimizer_step(self, _args: Any, _state: Any, _control: Any, **_: Any) -> None:
        if self._norm is None:  # The script does not clip.
            gradients = [each.grad for each in self._trainer.model.parameters() if each.grad is not None]
            norms = [each.norm().to(self._trainer.args.device) for each in gradients]
            self._norm = torch.stack(norms).norm() if norms else None
        self._norm = None if self._norm is None else _number(self._norm)
        scaler = self._trainer.accelerator.scaler  # In fp16, an overflow only skips its step.
        if not math.isfinite(self._norm or 0) and not (scaler and scaler.get_scale() >= 1):
            raise NonFiniteError(f"the gradient's norm is {self._norm} at step {self._link.step}")

    def on_step_end(self, args: Any, state: Any, _control: Any, **_: Any) -> None:
        lr = self._trainer.optimizer.param_groups[0]["lr"]
        figures = {"loss": float(self._loss), "grad_norm": self._norm, "lr": float(lr)}
        self._link.send(
            "step",
            step=state.global_step,
            **{name: value for name, value in figures.items() if value is not None and math.isfinite(value)},
            tokens=int(self._tokens) * args.world_size,
            seconds=round(time.perf_counter() - self._began, 5),
            memory=_memory(args.device),
        )
        self._loss, self._norm, self._tokens = 0.0, None, 0
        self._link.beat("EVALUATING")

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._is_saved_late = True

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._link.beat()

    def on_evaluate(self, _args: Any, state: Any, _control: Any, metrics: Any = None, **_: Any) -> None:
        if isinstance(loss := (metrics or {}).get("eval_loss"), float):
            self._link.send("eval", step=state.global_step, loss=loss)

    def _training_step(self, original: Callable[..., Any], model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        self._link.beat()
        if isinstance(inputs, Mapping) and torch.is_tensor(ids := inputs.get("input_ids")):
            mask = inputs.get("attention_mask")
            self._tokens = self._tokens + (mask.sum() if torch.is_tensor(mask) and mask.ndim == 2 else ids.numel())
        loss = original(model, inputs, *more, **options)
        self._loss = self._loss + loss.detach()
        return loss

    def _clip(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._norm = original(*arguments, **options)
        return self._norm

    def _after_step(
        self, original: Callable[..., Any], loss: Any, norm: Any, model: Any, *more: Any, **options: Any
    ) -> None:
        """An evaluation draws random numbers, so a checkpoint comes after it, and after the epoch's own."""
        original(loss, norm, model, *more, **options)
        state, is_after_epoch = self._trainer.state, self._is_saved_late
        self._is_saved_late = False
        ends_epoch = abs(state.epoch - round(state.epoch)) < 1e-9
        # Resumed from its very last step, a Trainer may take one more.
        if self._trainer.control.should_training_stop or (ends_epoch and not is_after_epoch):
            return
        step, every = state.global_step, self._link.orders["every_steps"]
        is_due = (
            step // every > self._saved_step // every if every else self._link.is_asked_to(f"save-{self._saved_step}")
        )
        wants_save, wants_stop = self._agreed(is_due, self._link.is_asked_to("stop"))
        if (wants_save or wants_stop) and step > self._saved_step:
            self._save(model, step)
        if wants_stop:
            self._link.send("stopped")
            self._trainer.accelerator.wait_for_everyone()
            sys.exit(STOPPED)  # Returning would let the script save its unfinished model as the result.

    def _save(self, model: Any, step: int) -> None:
        began = time.perf_counter()
        self._link.beat("SAVING")
        folder = save(self._trainer, model, Path(self._link.orders["checkpoints"]) / f".writing-script-{step}")
        self._link.send("saved", step=step, folder=str(folder), seconds=round(time.perf_counter() - began, 4))
        self._saved_step = step

    def _agreed(self, *wishes: bool) -> list[bool]:
        if self._trainer.args.world_size == 1:
            return list(wishes)
        votes = torch.tensor(wishes, dtype=torch.int32, device=self._trainer.args.device)
        torch.distributed.all_reduce(votes)
        return [bool(each) for each in votes.tolist()]


def _number(value: Any) -> float:
    return float(value.full_tensor() if hasattr(value, "full_tensor") else value)


def _memory(device: torch.device) -> dict[str, int]:
    """The script's own counters of its peak are only read, never reset."""
    if device.type != "cuda":
        return {"pid": os.getpid()}
    held, peak = torch.cuda.memory_allocated(device), torch.cuda.max_memory_allocated(device)
    limit = torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0]
    return {"pid": os.getpid(), "held": held, "peak": peak, "limit": limit}
