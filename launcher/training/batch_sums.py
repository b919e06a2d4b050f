"""A pass without gradients before a step's own, for a loss that needs a figure of the whole global batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ftlaunch.model import internals
from ftlaunch.training.recipe import Item, Recipe, spare_item


@torch.no_grad()
def sum_over_batch(recipe: Recipe, items: Sequence[Item], measure: Callable[[list[Any]], torch.Tensor]) -> torch.Tensor:
    """Sums what `measure` gives for each micro-batch of this rank's items, over all ranks. Every rank must call it."""
    context = recipe.context
    micro_batches = recipe.micro_batches(items)
    passes = context.mesh.forward_passes(context.all_gather(len(micro_batches)), has_backward=False)
    sums = []
    with recipe.trainer.accelerator.autocast():
        for micro_batch in micro_batches:
            context.heartbeat.micro_batch_size = len(micro_batch)
            sums.append(measure([item.value for item in micro_batch]))
        for _ in range(passes - len(micro_batches)):
            measure([spare_item(recipe, items).value])
    internals.reshard(recipe.model)
    everyone = context.mesh.of_each_share(context.all_gather([each.tolist() for each in sums]))
    return torch.tensor([each for of_rank in everyone for each in of_rank], dtype=torch.float64).sum(0)
