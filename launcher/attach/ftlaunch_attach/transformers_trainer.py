"""Wraps `train` of transformers' Trainer: check, resume, and watch."""

from __future__ import annotations

import functools
import inspect
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import transformers
from packaging.version import Version
from transformers.trainer_utils import TrainOutput

from .callback import AlreadyTrained, Supervised
from .checks import check_model, check_rows, generates, limits_of_resuming
from .identity import identity_of
from .link import Link
from .ranks import Ranks
from .rows import sample_batches, scan, tokenizer_of
from .training import Description, Findings, Training
from .weights import watch_draws

OLDEST = "4.46"


def attach(module: Any) -> None:
    if Version(transformers.__version__).release < Version(OLDEST).release:
        message = f"transformers {transformers.__version__} is older than {OLDEST}"
        Link().send("note", message=f"{message}, so the Trainer is not checked, saved or resumed")
        return
    watch_draws()
    train = module.Trainer.train

    @functools.wraps(train)
    def supervised_train(trainer: Any, *arguments: Any, **options: Any) -> Any:
        call = inspect.signature(train).bind(trainer, *arguments, **options)
        args = trainer.args
        if call.arguments.get("trial"):
            if args.process_index == 0:
                Link().send("note", message="the trials of a hyperparameter search are not saved or resumed")
            return train(trainer, *arguments, **options)
        describe = functools.partial(_describe, trainer, call.arguments.get("resume_from_checkpoint"))
        training = Training(Ranks(args.process_index, args.world_size, args.device), describe)
        if training.checkpoint:  # It is verified, which the script's own are not.
            call.arguments["resume_from_checkpoint"] = str(training.checkpoint)
        with training.running(), ExitStack() as stack:
            Supervised(training, trainer, _fit_micro_batch(trainer, training.micro_batch_limit)).attach(stack)
            try:
                return train(*call.args, **call.kwargs)
            except AlreadyTrained:
                return _end_as_before(trainer)

    module.Trainer.train = supervised_train


def _describe(trainer: Any, own_checkpoint: Any) -> Description:
    args = trainer.args
    rows = scan(trainer.train_dataset, tokenizer_of(trainer))
    held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
    held_out_rows = [scan(part, None) for part in held_out]
    sample = sample_batches(trainer)
    findings = Findings()
    check_model(trainer, findings)
    check_rows(trainer, rows, held_out_rows, sample.batches, findings)
    has_own_loader = type(trainer).get_train_dataloader is not transformers.Trainer.get_train_dataloader
    has_own_order = has_own_loader or type(trainer)._get_train_sampler is not transformers.Trainer._get_train_sampler
    is_shuffled = (
        bool(rows.count) and not has_own_order and getattr(args, "train_sampling_strategy", "") != "sequential"
    )
    return Description(
        identity=identity_of(trainer, rows, held_out_rows, own_checkpoint),
        output_dir=str(Path(args.output_dir).absolute()),
        findings=findings,
        notes=[*rows.notes(), *limits_of_resuming(trainer)],
        generates=generates(trainer),
        loss_shows_result=is_shuffled and not args.load_best_model_at_end,
        loader_draws=sample.draws or args.dataloader_persistent_workers or (has_own_loader and not generates(trainer)),
    )


def _fit_micro_batch(trainer: Any, most: int) -> int:
    """Takes the largest micro-batch up to `most` that divides the script's own, so that a step keeps its rows.

    Returns the size in use, or 0 where it cannot be changed. A `most` of 0 is no limit.
    """
    args = trainer.args
    own = int(args.per_device_train_batch_size)
    # Trainers that sample have fixed their groups by the micro-batch, and DeepSpeed has it in a config of its own.
    if generates(trainer) or trainer.is_deepspeed_enabled or args.auto_find_batch_size:
        return 0
    size = max(each for each in range(1, (most or own) + 1) if own % each == 0)
    if size == own:
        return own
    if trainer.accelerator.gradient_accumulation_steps > 1:  # Some versions let accelerate divide the loss.
        trainer.accelerator.gradient_accumulation_steps *= own // size
    args.per_device_train_batch_size = size
    args.gradient_accumulation_steps *= own // size
    trainer._train_batch_size = args.train_batch_size
    return size


def _end_as_before(trainer: Any) -> TrainOutput:
    """Does what `train` does after its last step, and returns what it returned in the attempt that trained."""
    trainer.control = trainer.callback_handler.on_train_end(trainer.args, trainer.state, trainer.control)
    if trainer.neftune_noise_alpha is not None:
        trainer.neftune_hook_handle.remove()
    trainer.is_in_train = False
    summary: dict[str, Any] = next((line for line in reversed(trainer.state.log_history) if "train_loss" in line), {})
    metrics = {name: value for name, value in summary.items() if name != "step"}
    return TrainOutput(trainer.state.global_step, metrics.get("train_loss", 0.0), metrics)
