"""The checks before the first step, on the script's own model and batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
import transformers

from .rows import IGNORED_LABEL, Rows, batches, has_length, scan, tokenizer_of

RESIZE = "call model.resize_token_embeddings(len(tokenizer)) after adding tokens"
MOSTLY = 0.5


class Findings(list[dict[str, str]]):
    def error(self, code: str, message: str, fix: str) -> None:
        self.append({"level": "error", "code": code, "message": message, "fix": fix})

    def warning(self, code: str, message: str, fix: str) -> None:
        self.append({"level": "warning", "code": code, "message": message, "fix": fix})


def check_model(trainer: Any, findings: Findings) -> None:
    if not any(weight.requires_grad for weight in trainer.model.parameters()):
        fix = "load an adapter with is_trainable=True, or leave some weights unfrozen"
        findings.error("model", "there is nothing to train: every weight is frozen", fix)
    device = trainer.args.device
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if trainer.args.bf16 and is_nvidia and torch.cuda.get_device_capability(device) < (8, 0):
        message = f"bf16 is only emulated on the {torch.cuda.get_device_name(device)}: slowly, and in more memory"
        findings.error("precision", message, "use fp16=True in place of bf16=True")


def check_rows(trainer: Any, rows: Rows, findings: Findings) -> None:
    if rows.count == 0:
        fix = "look at the script's filters, and at a max_length that cuts off every answer"
        findings.error("data", "no row is left to train on", fix)
    if not rows.count:
        return
    try:
        sample = list(batches(trainer))
    except Exception:  # The script meets the same error in its first step, with its own traceback.
        sample = []
    _check_ids(trainer, rows, sample, findings)
    labels = [batch["labels"] for batch in sample if torch.is_tensor(batch.get("labels"))]
    if labels and all((each == IGNORED_LABEL).all() for each in labels):
        fix = "raise max_length if it cuts off the answers, and check how the labels are masked"
        findings.error("data", f"none of {len(labels)} batches from all over the data has a label to learn", fix)
    if empty := rows.empty_answers:
        where = ", ".join(map(str, empty[:10]))
        message = f"{len(empty):,} of {rows.count:,} rows have an empty answer (lines {where} of the training set)"
        findings.error("data", message, "fill them in, or filter them out")
    _check_held_out(trainer, rows, findings)


def _check_ids(trainer: Any, rows: Rows, sample: list[Any], findings: Findings) -> None:
    try:
        size = trainer.model.get_input_embeddings().num_embeddings
    except (AttributeError, NotImplementedError):
        return
    pad = getattr(tokenizer_of(trainer), "pad_token_id", None)
    ids = [batch["input_ids"] for batch in sample if torch.is_tensor(batch.get("input_ids"))]
    highest = max([rows.highest_id, *(int(each.max()) for each in ids if each.numel())])
    if pad is not None and pad >= size:
        # Batches of one row are not padded, which hides the mistake until the batch grows.
        is_used = highest >= size or trainer.args.per_device_train_batch_size > 1
        message = f"the pad token's id is {pad}, and the embedding has {size:,} rows"
        (findings.error if is_used else findings.warning)("index_out_of_range", message, RESIZE)
    elif highest >= size:
        where = f"row {rows.row_of_highest:,}" if highest == rows.highest_id else "a batch"
        findings.error(
            "index_out_of_range", f"{where} has token {highest}, and the embedding has {size:,} rows", RESIZE
        )


def _check_held_out(trainer: Any, rows: Rows, findings: Findings) -> None:
    given, trained = trainer.eval_dataset, set(rows.digests)
    held_out = [
        digest
        for part in (given.values() if isinstance(given, dict) else [given])
        for digest in scan(part, trainer).digests
    ]
    if leaked := sum(digest in trained for digest in held_out):
        message = f"{leaked:,} of {len(held_out):,} held-out rows are also trained on, so their loss proves little"
        fix = "split the data once, and take both parts from that one split"
        (findings.error if leaked > MOSTLY * len(held_out) else findings.warning)("data", message, fix)


def limits_of_resuming(trainer: Any, generates: bool) -> Iterator[str]:
    """Why a restart of this script may end with other weights than an undisturbed run."""
    args, name = trainer.args, type(trainer).__name__
    callbacks = {type(each).__name__ for each in trainer.callback_handler.callbacks}
    has_own_loader = type(trainer).get_train_dataloader is not transformers.Trainer.get_train_dataloader
    is_racing = args.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    reasons = {
        f"{name} samples, and does not go on with the same prompts and completions": generates,
        f"{name} has a data loader of its own, which may not go on at the same row": has_own_loader and not generates,
        "the data is a stream, so it is not checked either": not has_length(trainer.train_dataset),
        "ignore_data_skip is set": args.ignore_data_skip,
        "this transformers does not save fp16's loss scale": args.fp16 and not hasattr(trainer, "_save_scaler"),
        "early stopping counts anew without restore_callback_states_from_checkpoint": (
            "EarlyStoppingCallback" in callbacks and not args.restore_callback_states_from_checkpoint
        ),
        "GPU kernels round differently from run to run, unless full_determinism is set": is_racing,
    }
    return (f"a restart may not end with the very same weights: {why}" for why, holds in reasons.items() if holds)
