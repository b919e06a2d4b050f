"""Follows the steps of transformers' Trainer: heartbeats, events, NaN, and the moments for a checkpoint."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from transformers import TrainerCallback

from .patching import wrap
from .ranks import gradient_norm
from .resuming import Resuming
from .training import Training


class AlreadyTrained(BaseException):
    """Leaves the Trainer's loop before its first step, with the end of an earlier attempt's training restored."""


class Supervised(TrainerCallback):  # type: ignore[misc]
    def __init__(self, training: Training, trainer: Any, micro_batch_size: int) -> None:
        self._training = training
        self._trainer = trainer
        self._micro_batch_size = micro_batch_size
        self._resuming = Resuming(training, trainer)
        self._loss: Any = 0.0
        self._norm: Any = None
        self._tokens: Any = 0
        self._has_ended_epoch = False
        self._has_script_saved = False

    def attach(self, stack: ExitStack) -> None:
        """A callback sees neither a step's loss and norm, nor the moments after all other callbacks."""
        trainer = self._trainer
        wrap(stack, trainer, "training_step", self._training_step)
        wrap(stack, trainer, "_maybe_log_save_evaluate", self._after_step)
        wrap(stack, trainer, "_mixed_mesh_grad_norm", self._clip)
        wrap(stack, trainer.accelerator, "clip_grad_norm_", self._clip)
        wrap(stack, trainer.callback_handler, "on_train_begin", self._begin)
        wrap(stack, trainer.callback_handler, "on_train_end", self._end)
        self._resuming.attach(stack)
        trainer.add_callback(self)
        stack.callback(trainer.remove_callback, self)

    def on_step_begin(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        self._training.begin_step(state.global_step + 1)

    def on_pre_optimizer_step(self, _args: Any, _state: Any, _control: Any, **_: Any) -> None:
        norm = self._norm
        if norm is None:  # The script does not clip.
            norm = gradient_norm(self._trainer.model)
        self._norm = None if norm is None else float(norm.full_tensor() if hasattr(norm, "full_tensor") else norm)
        self._training.check_gradient(self._norm, self._trainer.accelerator.scaler)

    def on_step_end(self, _args: Any, state: Any, _control: Any, **_: Any) -> None:
        lr = float(self._trainer.optimizer.param_groups[0]["lr"])
        loss = float(self._loss)
        self._training.end_step(state.global_step, loss=loss, grad_norm=self._norm, lr=lr, tokens=int(self._tokens))
        self._loss = 0.0
        self._norm = None
        self._tokens = 0

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._has_ended_epoch = True

    def on_save(self, *_: Any, **__: Any) -> None:
        self._has_script_saved = True

    def on_prediction_step(self, *_: Any, **__: Any) -> None:
        self._training.link.beat()

    def on_evaluate(self, _args: Any, state: Any, _control: Any, metrics: Any = None, **_: Any) -> None:
        loss = (metrics or {}).get("eval_loss")
        if isinstance(loss, float):
            self._training.send("eval", step=state.global_step, loss=loss)

    def _begin(self, original: Callable[..., Any], args: Any, state: Any, control: Any, **options: Any) -> Any:
        self._training.begin(state.global_step, state.max_steps, self._micro_batch_size)
        control = original(args, state, control, **options)
        self._resuming.begin()
        if self._training.is_finished:
            raise AlreadyTrained
        return control

    def _end(self, original: Callable[..., Any], args: Any, state: Any, control: Any, **options: Any) -> Any:
        """Saves the end of the training, with the best model loaded, so that no restart has to repeat it."""
        if not self._training.is_finished:
            self._training.save(state.global_step, self._resuming.write, is_finished=True)
        with self._training.ending(self._trainer.model):
            return original(args, state, control, **options)

    def _training_step(self, original: Callable[..., Any], model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        self._training.link.beat()
        if isinstance(inputs, Mapping) and torch.is_tensor(ids := inputs.get("input_ids")):
            mask = inputs.get("attention_mask")
            self._tokens = self._tokens + (mask.sum() if torch.is_tensor(mask) and mask.ndim == 2 else ids.numel())
        loss = original(model, inputs, *more, **options)
        self._loss = self._loss + loss.detach()
        return loss

    def _clip(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        self._norm = original(*arguments, **options)
        return self._norm

    def _after_step(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> None:
        """An evaluation draws random numbers, so a checkpoint comes after it, and after the epoch's own."""
        original(*arguments, **options)
        state = self._trainer.state
        is_after_epoch = self._has_ended_epoch
        self._has_ended_epoch = False
        ends_epoch = abs(state.epoch - round(state.epoch)) < 1e-9
        if self._trainer.control.should_training_stop or (ends_epoch and not is_after_epoch):
            return
        if _has_unused_samples(self._trainer):
            return
        # Without one of ours, a restart would go on from the script's own checkpoint, which is not exact.
        is_wanted = self._has_script_saved and not self._training.checkpoint
        self._training.save_or_stop_if_due(state.global_step, self._resuming.write, is_wanted=is_wanted)


def _has_unused_samples(trainer: Any) -> bool:
    """Returns whether later steps will learn from completions that GRPO or RLOO has already sampled."""
    passes = (getattr(trainer.args, "steps_per_generation", None) or 1) * getattr(trainer, "num_iterations", 1)
    return bool(getattr(trainer, "_step", 0) % passes)
