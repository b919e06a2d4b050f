"""Layers like Llama's, whose residual additions share a compiled kernel with the norm beside them.

Uncompiled, this would gain nothing. So the layers stay as they are unless compiling has succeeded.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.fused_norms import epsilon_of_plain_norm, normalized, normalized_backward
from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model import internals
from ftlaunch.model.sites import is_plain_layer

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer


@Compilable
def _added_and_normalized(x: Tensor, update: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    total = x + update
    return total, *normalized.eager(total, gain, epsilon)


@Compilable
def _added_backward(to_total: Tensor, to_normalized: Tensor, total: Tensor, gain: Tensor, inverse: Tensor) -> Tensor:
    return normalized_backward.eager(to_normalized, total, gain, inverse).add_(to_total)


class _ResidualNorm(torch.autograd.Function):
    """Returns the residual stream, after `update` if there is one, and its norm. The gain is frozen."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, update: Tensor | None, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
        if update is None:
            total = x.view_as(x)
            output, inverse = normalized(x, gain, epsilon)
        else:
            total, output, inverse = _added_and_normalized(x, update, gain, epsilon)
        ctx.save_for_backward(total, gain, inverse)
        return total, output

    @staticmethod
    def backward(ctx: Any, to_total: Tensor, to_normalized: Tensor) -> tuple[Any, ...]:
        gradient = _added_backward(to_total, to_normalized, *ctx.saved_tensors)
        return gradient, gradient if ctx.needs_input_grad[1] else None, None, None


def _fused_layer(layer: Any, x: Tensor, **options: Any) -> Tensor:
    def residual_norm(norm: Any, x: Tensor, update: Tensor | None) -> Any:
        return _ResidualNorm.apply(x, update, norm.weight, epsilon_of_plain_norm(norm))  # type: ignore[no-untyped-call]

    x, states = residual_norm(layer.input_layernorm, x, None)
    attended = layer.self_attn(hidden_states=states, **options)[0]
    x, states = residual_norm(layer.post_attention_layernorm, x, attended)
    output: Tensor = x + layer.mlp(states)
    return output


def _in_our_passes(layer: Any) -> Callable[..., Any]:
    own = layer.forward

    @wraps(own)
    def forward(*arguments: Any, **options: Any) -> Any:
        if not (current_pass.get() and len(arguments) == 1 and _added_backward.is_compiled):
            return own(*arguments, **options)
        return internals.run_as_layer(layer, partial(_fused_layer, layer, **options), *arguments)

    return forward


def fuse_residuals(scorer: "Scorer") -> list[bool]:
    """Fuses the layers that give their own output and gradients, on the arguments that the model calls them with."""
    calls = _options_in_a_pass(scorer)
    like = torch.empty(0, dtype=scorer.model.dtype, device=scorer.device)
    verdicts = []
    layers: Any = internals.gathered_modules(scorer.model)
    for layer in filter(calls.__contains__, layers):
        norms = layer.input_layernorm, layer.post_attention_layernorm
        is_able = calls[layer] is not None and all(epsilon_of_plain_norm(norm) for norm in norms)
        verdicts.append(is_able and _equals_own(layer, calls[layer], like))
        if verdicts[-1]:
            layer.forward = _in_our_passes(layer)
    return verdicts


@torch.no_grad()
def _options_in_a_pass(scorer: "Scorer") -> dict[Any, Any]:
    """Returns each plain layer's keyword arguments for two tokens; None unless its only other one is the states."""
    calls = {}

    def record(layer: Any, arguments: Any, options: dict[str, Any]) -> None:
        calls[layer] = options if len(arguments) == 1 else None

    layers = filter(is_plain_layer, scorer.model.modules())
    hooks = [layer.register_forward_pre_hook(record, with_kwargs=True) for layer in layers]
    try:
        scorer.model(input_ids=torch.tensor([[5, 6]], device=scorer.device), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    internals.reshard(scorer.model)
    return calls


def _equals_own(layer: Any, options: dict[str, Any], like: Tensor) -> bool:
    # Small beside what the layer adds to it, so that a layer that scales its updates stands out.
    x = (1e-2 * sample_like(like, 1, 2, len(layer.input_layernorm.weight))).requires_grad_()
    fused = partial(_fused_layer, layer, x, **options)
    try:
        return agree(fused, partial(layer.forward, x, **options), [x], rounding_of(like.dtype))
    except (TypeError, AttributeError):  # It passes other arguments, or more results, between its parts.
        return False
