"""Supervised fine-tuning, of an adapter or of all weights, for decoders and encoder-decoders.

The loss is the mean negative log-probability over the label tokens of the global batch. A mixture of experts gets no
load-balancing loss: it would depend on how the batch is split.
"""

from typing import Any

import torch

from ftlaunch.compute.scoring import host_batch
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.training.recipe import Item, Parts, Recipe


class SftRecipe(Recipe):
    task = "sft"

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        if arguments.get("label_smoothing_factor"):
            parts.scorer.extras.add("mean_log_probs")
        return super().create_trainer(parts, arguments)

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        # A decoder has nothing to predict its first token from.
        first = 0 if self.context.record.shape.encoder_decoder else 1
        chosen = [(examples[row], int(examples.lengths[row])) for row in rows]
        return [
            Item(each, tokens, sum(label != IGNORE_INDEX for label in each.labels[first:])) for each, tokens in chosen
        ]

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        batch = host_batch([each.input_ids for each in values], [each.labels for each in values])
        scores = model(**batch, fused_lm_head=True)
        smoothing = self.args.label_smoothing_factor if model.training else 0
        loss: torch.Tensor = -torch.lerp(scores.log_probs, scores.mean_log_probs, smoothing).sum()
        return loss
