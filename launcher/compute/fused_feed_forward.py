"""Gated feed-forward blocks that keep half as much for the backward pass: `activation(gate) * up` is made again."""

from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.fused_lora import Projection, is_decoding, is_fusible, projection_of
from ftlaunch.compute.proving import agree, is_close, rounding_of
from ftlaunch.model import internals

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer

PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}
ACTIVATIONS = ("silu", "tanh", "none")
"""SiLU, and GELU by its `approximate`."""


def _activated(gate: Tensor, kind: str) -> Tensor:
    return torch.nn.functional.silu(gate) if kind == "silu" else torch.nn.functional.gelu(gate, approximate=kind)


@Compilable
def _gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return _activated(gate, kind).mul_(up)


@Compilable
def _gated_backward(upstream: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the product again, and the gradients of `gate` and `up`. It overwrites `upstream`."""
    activated = _activated(gate, kind)
    to_up = upstream * activated
    to_activated = upstream.mul_(up)
    if kind == "silu":
        return activated.mul_(up), torch.ops.aten.silu_backward(to_activated, gate), to_up
    return activated.mul_(up), torch.ops.aten.gelu_backward(to_activated, gate, approximate=kind), to_up


class _GatedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kind: str, projection: Projection, *tensors: Any) -> Tensor:
        output, kept = projection.forward(_gated(gate, up, kind).to(projection.dtype), *tensors)
        ctx.save_for_backward(gate, up, *kept)
        ctx.kind = kind
        ctx.projection = projection
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        gate, up, *kept = ctx.saved_tensors
        to_product, to_layer = ctx.projection.backward(upstream, kept, to_input=True)
        product, to_gate, to_up = _gated_backward(to_product.to(gate.dtype), gate, up, ctx.kind)
        return to_gate, to_up, None, None, *to_layer(product.to(upstream.dtype), ctx.needs_input_grad[4:])


def fuse_feed_forward(scorer: "Scorer") -> list[bool]:
    """Fuses the gated blocks that give their own output and gradients on a sample."""
    verdicts = []
    blocks: Any = internals.gathered_modules(scorer.model)
    for block in blocks:
        if {name for name, _ in block.named_children()} == PARTS and is_fusible(block.down_proj):
            kind = _activation_of(block, scorer.device)
            verdicts.append(bool(kind and _equals_block(block, kind, scorer)))
            if kind and verdicts[-1]:
                block.forward = partial(_fused_block, block, kind)
    return verdicts


def _activation_of(block: Any, device: torch.device) -> str | None:
    if list(block.act_fn.parameters()):
        return None
    sample = torch.linspace(-6, 6, 97, device=device)
    return next((kind for kind in ACTIVATIONS if is_close(_activated(sample, kind), block.act_fn(sample), 1e-6)), None)


def _equals_block(block: Any, kind: str, scorer: "Scorer") -> bool:
    down = getattr(block.down_proj, "base_layer", block.down_proj)
    dtype = down.weight.dtype if internals.is_plain_linear(down) else scorer.model.dtype
    # Large enough to reach the limits at which some models clamp, and in fp16 small enough not to overflow.
    sizes = torch.tensor([1, 3 if dtype == torch.float16 else 30])
    x = torch.outer(sizes, torch.linspace(-1, 3, down.out_features))[None].to(scorer.device, dtype).requires_grad_()
    inputs = [x, *block.down_proj.parameters()]
    return agree(partial(_fused_block, block, kind, x), partial(block.forward, x), inputs, rounding_of(dtype))


def _fused_block(block: Any, kind: str, x: Tensor) -> Any:
    if x.ndim < 2 or not x.numel() or is_decoding(x):
        return type(block).forward(block, x)
    gate = block.gate_proj(x)
    up = block.up_proj(x)
    return _GatedLinear.apply(gate, up, kind, *projection_of(block.down_proj, gate))  # type: ignore[no-untyped-call]
