"""Supervised fine-tuning, of an adapter or of all weights, for decoders and encoder-decoders.

The loss is the mean negative log-probability over the label tokens of the global batch. A mixture of experts may
add its load-balancing loss.
"""

from typing import Any

import torch

from ftlaunch.compute.scoring import host_batch
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.training.load_balancing import LoadBalancing
from ftlaunch.training.recipe import Item, Parts, Recipe

EAFT_HIGHEST_ENTROPY = 3.0
"""About that of 20 tokens that are equally likely."""


class SftRecipe(Recipe):
    """Raises the probability of the label tokens."""

    task = "sft"
    is_pure = True
    _balancing: LoadBalancing | None = None

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        if arguments.get("label_smoothing_factor"):
            parts.scorer.extras.add("mean_log_probs")
        if parts.context.config.train.token_weights == "eaft":
            parts.scorer.extras.add("entropy")
        return super().create_trainer(parts, arguments)

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        # A decoder has nothing to predict its first token from.
        first = 0 if self.context.record.shape.encoder_decoder else 1
        chosen = [(examples[row], int(examples.lengths[row])) for row in rows]
        return [
            Item(each, tokens, sum(label != IGNORE_INDEX for label in each.labels[first:])) for each, tokens in chosen
        ]

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        items = super().local_batch(step, rows)
        if self.context.config.train.router_aux_loss_coef:
            self._balancing = LoadBalancing(self, self._token_loss)
            self._balancing.count(items)
        return items

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        if not (self._balancing and model.training):
            return self._token_loss(model, values)
        loss, balance = self._balancing.losses(model, values)
        self.sums["aux_loss"] += balance.detach()
        return loss + self.context.config.train.router_aux_loss_coef * balance

    def _token_loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        batch = host_batch([each.input_ids for each in values], [each.labels for each in values])
        scores = model(**batch, fused_lm_head=True)
        smoothing = self.args.label_smoothing_factor if model.training else 0
        losses: torch.Tensor = -torch.lerp(scores.log_probs, scores.mean_log_probs, smoothing)
        kind = self.context.config.train.token_weights
        if kind == "equal" or not model.training:
            return losses.sum()
        weights = scores.log_probs.detach().exp() if kind == "dft" else scores.entropy / EAFT_HIGHEST_ENTROPY
        weighted: torch.Tensor = (weights * losses).sum()
        # Only the gradient is weighted. The value stays the plain loss, which falls as the model learns.
        return weighted - weighted.detach() + losses.detach().sum()
