"""A pass without gradients before a step's own, for a loss that needs a figure of the whole global batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ftlaunch.model import internals
from ftlaunch.training.recipe import Item, Recipe, micro_batches_of, spare_item


@torch.no_grad()
def sum_over_batch(recipe: Recipe, items: Sequence[Item], measure: Callable[[list[Any]], torch.Tensor]) -> torch.Tensor:
    """Sums what `measure` gives for each micro-batch of this rank's items, over all ranks. Every rank must call it."""
    context, plan = recipe.context, recipe.plan
    parts = micro_batches_of(recipe, items)
    # Under FSDP every rank gathers weights in every pass, so one with too few runs spares.
    spares = max(context.all_gather(len(parts))) - len(parts) if plan.strategy == "fsdp" else 0
    sums = []
    with recipe.accelerator.autocast():
        for part in parts:
            context.heartbeat.micro_batch_size = len(part)
            sums.append(measure([item.value for item in part]))
        for _ in range(spares):
            measure([spare_item(recipe, items).value])
    internals.reshard(recipe.model)
    everyone = context.all_gather([each.tolist() for each in sums])
    return torch.tensor([each for own in everyone for each in own], dtype=torch.float64).sum(0)
