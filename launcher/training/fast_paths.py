"""Gives a loaded model the kernels that its plan names and that prove themselves on it."""

from pkgutil import resolve_name
from typing import Any

import torch

from ftlaunch.compute.dropout import seed_dropout
from ftlaunch.compute.scoring import Scorer
from ftlaunch.model import internals
from ftlaunch.model.loading import DTYPES
from ftlaunch.planning.kernels import COMPILED, LAST_LAYER, Kernel, kernels_of
from ftlaunch.training.context import Context


def fast_scorer(context: Context, model: Any, device: torch.device) -> Scorer:
    """`device` is where the model takes its input."""
    scorer = Scorer(internals.transformers_model(model.eval()))
    scorer.device, scorer.dtype = device, DTYPES[context.plan.precision]
    if context.record.seeded_dropout and seed_dropout(scorer.model):
        scorer.dropout_seed = 0
    is_reference = not any(weight.requires_grad for weight in model.parameters())
    for kernel in kernels_of(context.planner_inputs, context.plan):
        if (kernel is COMPILED and is_reference) or (kernel is LAST_LAYER and _would_change_masks(context)):
            continue
        with context.heartbeat.waiting():  # Under FSDP, each proof gathers weights.
            verdicts = resolve_name(f"ftlaunch.compute.{kernel.install}")(scorer)
        internals.reshard(model)
        if not (all(verdicts) or is_reference):
            context.event("note", code="kernel", message=_fallback(kernel, verdicts))
    return scorer


def _would_change_masks(context: Context) -> bool:
    """A run of 0.1.0 draws its masks one layer after another, so its layers must keep the sizes that they had."""
    config, plan, record = context.config, context.plan, context.record
    was_trimmed = config.lora.enabled and plan.strategy != "fsdp" and not plan.gradient_checkpointing
    return not record.seeded_dropout and bool(config.lora.dropout or record.shape.dropout) and not was_trimmed


def _fallback(kernel: Kernel, verdicts: list[bool]) -> str:
    where = f" in {verdicts.count(False)} of {len(verdicts)} places" if any(verdicts) else ""
    return f"{kernel.name} did not reproduce the plain result on this model and device{where}, so {kernel.otherwise}"
