"""Computes an attention module's queries, keys and values together, though its own code asks for them one by one."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftlaunch.compute.fused_lora import fused_linears, input_dtype, is_fusible, random_adapters, rounding_for
from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.proving import agree, sample_like
from ftlaunch.model import internals
from ftlaunch.model.sites import attention_projections

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer


class _Siblings:
    """Stands in for layers during one call of their module. The first that is asked computes those after it too."""

    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._input: Tensor | None = None
        self._outputs: dict[int, Tensor] = {}

    def forward(self, number: int, x: Tensor) -> Tensor:
        if x is not self._input or number not in self._outputs:
            now = current_pass.get()
            # The last layer's queries are for fewer tokens than its keys and values.
            is_trimmed = now and now.needed is not None and x.shape[1] != now.tokens
            layers = self._layers[number : number + 1 if is_trimmed else None]
            self._input = x
            self._outputs = dict(enumerate(fused_linears(layers, x), start=number))
        return self._outputs.pop(number)


def _with_siblings(forward: Callable[..., Any], layers: Sequence[Any]) -> Callable[..., Any]:
    """Wraps a module's `forward`. Outside of our passes, as in generation, its layers are as they were."""

    @wraps(forward)
    def together(*arguments: Any, **options: Any) -> Any:
        if not current_pass.get():
            return forward(*arguments, **options)
        siblings = _Siblings(layers)
        own = [vars(layer).get("forward") for layer in layers]
        try:
            for number, layer in enumerate(layers):
                vars(layer)["forward"] = partial(siblings.forward, number)
            return forward(*arguments, **options)
        finally:
            for layer, its_forward in zip(layers, own, strict=True):
                del vars(layer)["forward"]
                if its_forward:
                    vars(layer)["forward"] = its_forward

    return together


def share_inputs(scorer: "Scorer") -> list[bool]:
    """Joins the projections that a sample pass gives one input, and that together give their own results."""
    inputs = _inputs_in_a_pass(scorer)
    verdicts = []
    for module in internals.gathered_modules(scorer.model):
        layers = attention_projections(module)
        calls = inputs.get(module)
        if not calls:  # A pass over text leaves out a vision tower.
            continue
        is_shared = [layer for layer, _ in calls] == layers and all(x is calls[0][1] for _, x in calls)
        verdicts.append(is_shared and all(map(is_fusible, layers)) and _equal_their_own(layers, scorer))
        if verdicts[-1]:
            module.forward = _with_siblings(module.forward, layers)
    return verdicts


@torch.no_grad()
def _inputs_in_a_pass(scorer: "Scorer") -> dict[Any, list[tuple[Any, Tensor]]]:
    """Returns, for each attention module, its projections in the order of their calls, each with its input."""
    inputs: dict[Any, list[tuple[Any, Tensor]]] = {}

    def record(module: Any, layer: Any, arguments: tuple[Tensor, ...]) -> None:
        inputs.setdefault(module, []).append((layer, arguments[0]))

    with ExitStack() as hooks:
        for module in scorer.model.modules():
            for layer in attention_projections(module):
                hooks.enter_context(layer.register_forward_pre_hook(partial(record, module)))
        scorer.model(input_ids=torch.tensor([[5, 6]], device=scorer.device), use_cache=False)
    internals.reshard(scorer.model)
    return inputs


def _equal_their_own(layers: Sequence[Any], scorer: "Scorer") -> bool:
    like = torch.empty(0, dtype=input_dtype(layers[0], scorer.model), device=scorer.device)
    x = sample_like(like, 2, layers[0].in_features).requires_grad_()
    weights = [weight for layer in layers for weight in layer.parameters()]
    with random_adapters(layers):
        return agree(
            lambda: torch.cat(list(fused_linears(layers, x)), 1),
            lambda: torch.cat([layer(x) for layer in layers], 1),
            [x, *weights],
            rounding_for(layers, like.dtype),
        )
