"""A mixture's experts with few passes over the tokens' copies, and no sorted additions on the way back.

Each token is copied once for each of its experts. Its routing weight is applied to the narrow state between the two
products, and both the result and the input's gradient are sums of gathered rows.
"""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.gated_blocks import activation_of, gated, gated_backward
from ftlaunch.compute.passes import compute_dtype, current_pass
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model import internals
from ftlaunch.model.sites import is_gated_experts

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer

IMPLEMENTATION = "ftlaunch"


@Compilable
def _summed_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Adds up each token's rows. `places` is (tokens, experts for each)."""
    return rows[places].sum(1)


@Compilable
def _weighted_gate(both: Tensor, weights: Tensor, kind: str) -> Tensor:
    gate, up = both.chunk(2, 1)
    return gated.eager(gate, up, kind).mul_(weights)


@Compilable
def _weighted_gate_backward(upstream: Tensor, both: Tensor, weights: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    gate, up = both.chunk(2, 1)
    product, to_gate, to_up = gated_backward.eager((upstream * weights).to(both.dtype), gate, up, kind)
    return torch.cat([to_gate, to_up], 1), product.mul_(upstream).sum(1, keepdim=True, dtype=torch.float32)


class _Route(torch.autograd.Function):
    """From tokens to their rows among the experts, or back. Each way is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, tokens: Tensor, places: Tensor, is_outward: bool) -> Tensor:
        ctx.save_for_backward(tokens, places)
        ctx.is_outward = is_outward
        return states.index_select(0, tokens) if is_outward else _summed_rows(states, places)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        tokens, places = ctx.saved_tensors
        return _summed_rows(upstream, places) if ctx.is_outward else upstream.index_select(0, tokens), None, None, None


class _WeightedGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor, order: Tensor, places: Tensor, kind: str) -> Tensor:
        in_order = weights.flatten().index_select(0, order).float()[:, None]
        ctx.save_for_backward(both, in_order, places)
        ctx.kind = kind
        return _weighted_gate(both, in_order, kind)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        both, in_order, places = ctx.saved_tensors
        to_both, to_weights = _weighted_gate_backward(upstream, both, in_order, ctx.kind)
        return to_both, to_weights.flatten()[places], None, None, None


def _fused(experts: Any, kind: str, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """`chosen` and `weights` are (tokens, experts for each)."""
    route: Any = _Route.apply
    gate: Any = _WeightedGate.apply
    dtype = compute_dtype(x)
    numbers, order = chosen.flatten().sort(stable=True)
    every_expert = torch.arange(experts.num_experts, device=x.device)
    ends = torch.searchsorted(numbers, every_expert, right=True, out_int32=True)
    places = order.argsort().view(chosen.shape)
    tokens = order // chosen.shape[1]
    with torch.autocast(x.device.type, enabled=False):
        rows = route(x.to(dtype), tokens, places, True)
        both = internals.grouped_product(rows, experts.gate_up_proj.to(dtype).mT, ends)
        del rows
        results = internals.grouped_product(
            gate(both, weights, order, places, kind), experts.down_proj.to(dtype).mT, ends
        )
        output: Tensor = route(results, tokens, places, False)
    return output.to(x.dtype)


def _in_training(own: Any, experts: Any, *arguments: Tensor, **options: Tensor) -> Any:
    """Generation keeps transformers' own forms, which suit few tokens."""
    kind = getattr(experts, "proven_activation", None)
    if kind and len(arguments) == 3 and (torch.is_grad_enabled() or current_pass.get()):
        return _fused(experts, kind, *arguments)
    return own(experts, *arguments, **options)


def fuse_experts(scorer: "Scorer") -> list[bool]:
    """Fuses the experts that give their own output and gradients on a sample."""
    verdicts = []
    proven = []
    modules: Any = internals.gathered_modules(scorer.model)
    for experts in filter(is_gated_experts, modules):
        kind = activation_of(experts.act_fn, scorer.device)
        is_replaceable = internals.experts_implementation(experts) in ALL_EXPERTS_FUNCTIONS
        verdicts.append(bool(kind and is_replaceable and _equals_own(experts, kind, scorer)))
        if verdicts[-1]:
            proven.append((experts, kind))
    for experts, kind in proven:
        experts.proven_activation = kind
        own = internals.experts_implementation(experts)
        if not own.startswith(IMPLEMENTATION):
            ALL_EXPERTS_FUNCTIONS.register(f"{IMPLEMENTATION}_{own}", partial(_in_training, ALL_EXPERTS_FUNCTIONS[own]))
            internals.use_experts_implementation(experts, f"{IMPLEMENTATION}_{own}")
    return verdicts


def _equals_own(experts: Any, kind: str, scorer: "Scorer") -> bool:
    down = experts.down_proj
    like = torch.empty(0, dtype=down.dtype, device=scorer.device)
    # Large enough to reach the limits at which some models clamp, and in fp16 small enough not to overflow.
    sizes = torch.tensor([[1], [1], [3 if like.dtype == torch.float16 else 30]]).to(like)
    x = (sizes * sample_like(like, 3, down.shape[1])).requires_grad_()
    del down
    chosen = (torch.tensor([[1, 0], [0, -1], [-1, 0]]) % experts.num_experts).to(scorer.device)
    weights = sample_like(like, 3, 2).sigmoid().requires_grad_()
    fused = partial(_fused, experts, kind, x, chosen, weights)
    return agree(fused, partial(experts.forward, x, chosen, weights), (x, weights), rounding_of(like.dtype))
