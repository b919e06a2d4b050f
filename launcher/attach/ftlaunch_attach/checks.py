"""The checks before the first step, on the script's own model and batches."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .rows import IGNORED_LABEL, Rows, tokenizer_of
from .training import Findings

RESIZE = "call model.resize_token_embeddings(len(tokenizer)) after adding tokens"
MOSTLY = 0.5
GENERATING = ("GRPO", "RLOO", "Online", "PPO")


def generates(trainer: Any) -> bool:
    """Returns whether the trainer samples the completions that it learns from."""
    return any(word in kind.__name__ for kind in type(trainer).__mro__ for word in GENERATING)


def check_model(trainer: Any, findings: Findings) -> None:
    if not any(weight.requires_grad for weight in trainer.model.parameters()):
        fix = "load an adapter with is_trainable=True, or leave some weights unfrozen"
        findings.error("model", "there is nothing to train: every weight is frozen", fix)
    device = trainer.args.device
    is_nvidia = device.type == "cuda" and not torch.version.hip
    if trainer.args.bf16 and is_nvidia and torch.cuda.get_device_capability(device) < (8, 0):
        message = f"bf16 is only emulated on the {torch.cuda.get_device_name(device)}: slowly, and in more memory"
        findings.error("precision", message, "use fp16=True in place of bf16=True")


def check_rows(trainer: Any, rows: Rows, held_out: list[Rows], sample: list[Any], findings: Findings) -> None:
    if rows.count == 0:
        fix = "look at the script's filters, and at a max_length that cuts off every answer"
        findings.error("data", "no row is left to train on", fix)
    if not rows.count:
        return
    _check_ids(trainer, rows, sample, findings)
    labels = [batch["labels"] for batch in sample if torch.is_tensor(batch.get("labels"))]
    if labels and all((each == IGNORED_LABEL).all() for each in labels):
        fix = "raise max_length if it cuts off the answers, and check how the labels are masked"
        findings.error("data", f"none of {len(labels)} batches from all over the data has a label to learn", fix)
    elif labels:
        _check_end_token(trainer, rows, sample, findings)
    if empty := rows.empty_answers:
        where = ", ".join(map(str, empty[:10]))
        message = f"{len(empty):,} of {rows.count:,} rows have an empty answer (lines {where} of the training set)"
        findings.error("data", message, "fill them in, or filter them out")
    _check_held_out(rows, held_out, findings)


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


def _check_end_token(trainer: Any, rows: Rows, sample: list[Any], findings: Findings) -> None:
    """Warns if a model that writes text is never taught to end it."""
    model = trainer.model
    if not getattr(model, "can_generate", bool)():
        return
    tokenizer = tokenizer_of(trainer)
    ends: set[int] = set()
    for owner in (tokenizer, getattr(model, "generation_config", None)):
        given = getattr(owner, "eos_token_id", None)
        ends.update(given if isinstance(given, list) else [] if given is None else [given])

    def has_end(column: str, batch: Any) -> bool:
        tokens = batch.get(column)
        if not torch.is_tensor(tokens):
            return False
        mask = batch.get("attention_mask")
        if column == "input_ids" and torch.is_tensor(mask) and mask.shape == tokens.shape:
            tokens = tokens[mask != 0]
        return any(end in tokens for end in ends)

    is_token_level = all(batch["labels"].ndim == 2 for batch in sample if torch.is_tensor(batch.get("labels")))
    if not ends or not is_token_level or any(has_end("labels", batch) for batch in sample):
        return
    is_masked = any(has_end("input_ids", batch) for batch in sample)
    if rows.has_end_token and not is_masked:  # Long documents, whose ends the sample has missed.
        return
    if is_masked and getattr(tokenizer, "pad_token_id", None) in ends:
        why = "the end token is also the pad token, and is masked"
        fix = "give the tokenizer a pad token of its own, or mask the labels by the attention mask"
    else:
        why = "the end token is masked" if is_masked else "the rows have none"
        fix = "end each answer with tokenizer.eos_token, keep it in the labels, and see that max_length leaves it in"
    findings.warning("never_stops", f"the model will never learn to stop: no label is an end token, since {why}", fix)


def _check_held_out(rows: Rows, parts: list[Rows], findings: Findings) -> None:
    trained = set(rows.digests)
    held_out = [digest for part in parts for digest in part.digests]
    if leaked := sum(digest in trained for digest in held_out):
        message = f"{leaked:,} of {len(held_out):,} held-out rows are also trained on, so their loss proves little"
        fix = "split the data once, and take both parts from that one split"
        (findings.error if leaked > MOSTLY * len(held_out) else findings.warning)("data", message, fix)


def limits_of_resuming(trainer: Any) -> Iterator[str]:
    """Why a restart of this script may end with other weights than an undisturbed run."""
    args = trainer.args
    is_racing = args.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled()
    reasons = {
        "vLLM's samples do not follow torch's random state": getattr(args, "use_vllm", False),
        "the reference model that sync_ref_model changes is not saved": getattr(args, "sync_ref_model", False),
        "random draws in persistent data loader workers would begin anew": args.dataloader_persistent_workers,
        "ignore_data_skip is set": args.ignore_data_skip,
        "this transformers does not save fp16's loss scale": args.fp16 and not hasattr(trainer, "_save_scaler"),
        "GPU kernels round differently from run to run, unless full_determinism is set": is_racing,
    }
    return (f"a restart may not end with the very same weights: {why}" for why, holds in reasons.items() if holds)
