"""The load-balancing loss of a mixture of experts, over the global batch: transformers' own, were it one pass.

It is the number of experts times the sum, over experts, of the share of tokens sent there and the router's mean
probability for it. Only the second has a gradient. So a pass without gradients counts the shares first, and the loss
is then a sum over tokens, whatever the micro-batch.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftlaunch.data.store import Example
from ftlaunch.training.batch_sums import sum_over_batch
from ftlaunch.training.recipe import Item, Recipe


def reports_routing(model: Any) -> bool:
    """Whether the model routes by softmax and top k, as those do for which transformers has this loss."""
    has_loss = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
    has_top_k = getattr(model.config.get_text_config(), "num_experts_per_tok", None)
    takes_options = any(each.kind is each.VAR_KEYWORD for each in inspect.signature(model.forward).parameters.values())
    return bool(has_loss and has_top_k and takes_options and not model.config.is_encoder_decoder)


@dataclass
class LoadBalancing:
    recipe: Recipe
    forward: Callable[[Any, list[Example]], Tensor]
    """The recipe's pass over a micro-batch, on padded rows."""

    def count(self, items: Sequence[Item]) -> None:
        """Counts where a step's tokens go. Every rank must call it, with its items."""
        top_k = self.recipe.scorer.model.config.get_text_config().num_experts_per_tok

        def choices(values: list[Example]) -> Tensor:
            routing = self._routing(self.recipe.model, values)[1]
            return torch.zeros_like(routing).scatter(1, routing.topk(top_k).indices, 1).sum(0, dtype=torch.float64)

        counts = sum_over_batch(self.recipe, items, choices)
        routed = counts.sum() / top_k
        weight = sum(self.recipe.context.all_gather(sum(item.weight for item in items)))
        # The runner divides all sums by the batch's weight.
        self._factors = (len(counts) * counts / routed * weight / routed).float()

    def losses(self, model: Any, values: list[Example]) -> tuple[Tensor, Tensor]:
        """The recipe's own loss, and this micro-batch's part of the load-balancing one."""
        loss, routing = self._routing(model, values)
        return loss, (routing.sum(0) * self._factors.to(routing.device)).sum().to(loss.device)

    def _routing(self, model: Any, values: list[Example]) -> tuple[Tensor, Tensor]:
        """Also returns the routers' probabilities, as (tokens of all layers, experts). A last token is not routed."""
        body = self.recipe.scorer.model.base_model
        logits = []

        def ask(_body: Any, arguments: Any, options: dict[str, Any]) -> Any:
            return arguments, options | {"output_router_logits": True}

        with (
            body.register_forward_pre_hook(ask, with_kwargs=True),
            body.register_forward_hook(lambda _body, _inputs, output: logits.extend(output.router_logits)),
        ):
            loss = self.forward(model, values)
        width = logits[0].numel() // logits[0].shape[-1] // len(values)
        places = [row * width + at for row, each in enumerate(values) for at in range(len(each.input_ids) - 1)]
        real = torch.tensor(places, device=loss.device)
        return loss, torch.cat([each.flatten(0, -2).to(loss.device)[real] for each in logits]).float().softmax(1)
