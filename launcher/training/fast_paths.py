"""Gives a loaded model the kernels that its plan names and that prove themselves on it."""

from typing import Any

import torch

from ftlaunch.compute.fused_lora import fuse_feed_forward, fuse_lora
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.scoring import Scorer
from ftlaunch.model import internals
from ftlaunch.training.context import Context


def fast_scorer(context: Context, model: Any, device: torch.device) -> Scorer:
    """`device` is where the model takes its input."""
    scorer, plan = Scorer(internals.transformers_model(model.eval())), context.plan
    if context.config.train.fast and plan.strategy in ("single", "ddp"):
        if scorer.model is not model:
            fuse_lora(model)
            fuse_feed_forward(model)
            fuse_norms(model)
        scorer.try_fused_head(device)
    with context.heartbeat.waiting():  # Under FSDP, each forward pass gathers weights.
        if plan.packing and not scorer.try_packing(device):
            message = "packed examples did not reproduce this model's padded results, so rows are padded"
            context.event("note", message=message)
    internals.reshard(model)
    return scorer
