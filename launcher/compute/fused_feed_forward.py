"""Gated feed-forward blocks as one operation, which keeps little for the backward pass.

It keeps `gate` and `up`, and makes `activation(gate) * up` again. A tiled block keeps only its input: it works on a
few thousand tokens at a time, and makes `gate` and `up` again too. So a long example takes it no more memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.fused_lora import (
    input_dtype,
    is_decoding,
    is_fusible,
    projections_of,
    random_adapters,
    rounding_for,
)
from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.products import ALL_ROWS, TENSORS_PER_LAYER, Gradients, Products, Projection
from ftlaunch.compute.proving import agree, is_close
from ftlaunch.model import internals
from ftlaunch.model.sites import is_gated_block

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer

ACTIVATIONS = ("silu", "tanh", "none")
"""SiLU, and GELU by its `approximate`."""
INNER_TENSORS = 2 * TENSORS_PER_LAYER
"""Those of the gate and up projections, which come before those of the down projection."""


def _activated(gate: Tensor, kind: str) -> Tensor:
    return torch.nn.functional.silu(gate) if kind == "silu" else torch.nn.functional.gelu(gate, approximate=kind)


@Compilable
def gated(gate: Tensor, up: Tensor, kind: str) -> Tensor:
    return _activated(gate, kind).mul_(up)


@Compilable
def gated_backward(upstream: Tensor, gate: Tensor, up: Tensor, kind: str) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the product again, and the gradients of `gate` and `up`. That of `gate` overwrites `upstream`."""
    activated = _activated(gate, kind)
    to_up = upstream * activated
    upstream.mul_(up)
    if kind == "silu":
        torch.ops.aten.silu_backward.grad_input(upstream, gate, grad_input=upstream)
    else:
        torch.ops.aten.gelu_backward.grad_input(upstream, gate, approximate=kind, grad_input=upstream)
    return activated.mul_(up), upstream, to_up


@dataclass(frozen=True)
class _Call:
    """How one call of a block is computed."""

    projections: list[Projection]
    """Gate, up and down."""
    kind: str
    width: int
    tile_tokens: int
    """0 for all tokens at once."""


@dataclass(frozen=True)
class _Block:
    """A block's arithmetic, on (tokens, hidden) matrices."""

    call: _Call
    inner: Products
    outer: Products

    def tiles(self, tokens: int) -> list[slice]:
        size = self.call.tile_tokens
        return [slice(start, start + size) for start in range(0, tokens, size)]

    def unpacked(self) -> "_Block":
        return _Block(self.call, self.inner.unpacked(), self.outer.unpacked())

    def states(self, x: Tensor, rows: slice = ALL_ROWS) -> tuple[Tensor, list[Any]]:
        """Returns the input of the down projection, and the states that the backward pass needs."""
        gate = x.new_empty(len(x), self.call.width)
        up = torch.empty_like(gate)
        inner_low_rank = self.inner.low_rank(x, rows)
        self.inner.forward(x, inner_low_rank, [gate, up])
        product = gated(gate, up, self.call.kind)
        return product, [gate, up, inner_low_rank, self.outer.low_rank(product, rows)]

    def forward_in_tiles(self, x: Tensor, output: Tensor) -> None:
        block = self.unpacked()
        for rows in self.tiles(len(x)):
            product, states = block.states(x[rows], rows)
            block.outer.forward(product, states[-1], [output[rows]])
            del product, states

    def backward(
        self, upstream: Tensor, x: Tensor, states: list[Any], to_x: Any, is_trained: Sequence[bool], rows: slice
    ) -> Gradients:
        """Writes the gradient of `x` into `to_x`, and returns those of the layers' tensors."""
        gate, up, inner_low_rank, outer_low_rank = states
        to_product = torch.empty_like(gate)
        to_outer_layer = self.outer.backward([upstream], outer_low_rank, to_product, rows)
        product, to_gate, to_up = gated_backward(to_product, gate, up, self.call.kind)
        to_outer = to_outer_layer(product, is_trained[INNER_TENSORS:])
        del product, to_outer_layer
        return self.inner.backward([to_gate, to_up], inner_low_rank, to_x, rows)(x, is_trained) + to_outer

    def backward_in_tiles(self, upstream: Tensor, x: Tensor, to_x: Any, is_trained: Sequence[bool]) -> Gradients:
        block = self.unpacked()
        sums: list[Any] = []
        for rows in self.tiles(len(x)):
            states = block.states(x[rows], rows)[1]
            part = None if to_x is None else to_x[rows]
            gradients = block.backward(upstream[rows], x[rows], states, part, is_trained, rows)
            if sums:
                torch._foreach_add_(*([each for each in some if each is not None] for some in (sums, gradients)))
            else:
                sums = gradients if len(x) <= self.call.tile_tokens else [_widened(each) for each in gradients]
            del states, gradients
        return sums


def _widened(gradient: Tensor | None) -> Tensor | None:
    return None if gradient is None else gradient.float()


class _FeedForward(torch.autograd.Function):
    """Saves what the backward pass needs, and leaves the work that only fills the output in `unfinished`.

    Gradient checkpointing ends a recomputation once all is saved. That is before this work, which so is done only once.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, unfinished: list[Callable[[Tensor], None]], *tensors: Any) -> Tensor:
        inner = Products.of_layers(call.projections[:2], tensors[:INNER_TENSORS])
        outer = Products.of_layers(call.projections[2:], tensors[INNER_TENSORS:])
        block = _Block(call, inner, outer)
        inputs = x.flatten(0, -2).to(inner.dtype)
        states: list[Any] = []
        if call.tile_tokens:
            unfinished.append(partial(block.forward_in_tiles, inputs))
        else:
            product, states = block.states(inputs)
            unfinished.append(lambda output: outer.forward(product, states[-1], [output]))
        ctx.save_for_backward(inputs, *inner.operands, *outer.operands, *states)
        ctx.call = call
        ctx.operand_counts = len(inner.operands), len(outer.operands)
        return inputs.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        inputs, *saved = ctx.saved_tensors
        call = ctx.call
        inner, outer = ctx.operand_counts
        block = _Block(
            call,
            Products(call.projections[:2], saved[:inner]),
            Products(call.projections[2:], saved[inner : inner + outer]),
        )
        to_x = inputs.new_empty(upstream.shape) if ctx.needs_input_grad[0] else None
        to_inputs = None if to_x is None else to_x.flatten(0, -2)
        to_output = upstream.flatten(0, -2)
        is_trained = ctx.needs_input_grad[3:]
        if call.tile_tokens:
            gradients = block.backward_in_tiles(to_output, inputs, to_inputs, is_trained)
        else:
            gradients = block.backward(to_output, inputs, saved[inner + outer :], to_inputs, is_trained, ALL_ROWS)
        return to_x, None, None, *gradients


def fuse_feed_forward(scorer: "Scorer") -> list[bool]:
    """Fuses the gated blocks that give their own output and gradients on a sample."""
    verdicts = []
    blocks: Any = internals.gathered_modules(scorer.model)
    for block in filter(is_gated_block, blocks):
        kind = activation_of(block.act_fn, scorer.device) if all(map(is_fusible, _layers_of(block))) else None
        verdicts.append(bool(kind and _equals_block(block, kind, scorer)))
        if kind and verdicts[-1]:
            block.forward = partial(_fused_block, block, kind)
    return verdicts


def _layers_of(block: Any) -> list[Any]:
    return [block.gate_proj, block.up_proj, block.down_proj]


def activation_of(function: Any, device: torch.device) -> str | None:
    """Returns which of `ACTIVATIONS` a module computes."""
    if list(function.parameters()):
        return None
    sample = torch.linspace(-6, 6, 97, device=device)
    return next((kind for kind in ACTIVATIONS if is_close(_activated(sample, kind), function(sample), 1e-6)), None)


def _equals_block(block: Any, kind: str, scorer: "Scorer") -> bool:
    layers = _layers_of(block)
    if block.gate_proj.in_features != block.down_proj.out_features:
        return False
    dtype = input_dtype(block.down_proj, scorer.model)
    # Large enough to reach the limits at which some models clamp, and in fp16 small enough not to overflow.
    sizes = torch.tensor([1, 3 if dtype == torch.float16 else 30])
    x = torch.outer(sizes, torch.linspace(-1, 3, block.gate_proj.in_features))[None].to(scorer.device, dtype)
    inputs = [x.requires_grad_(), *block.parameters()]
    fused = partial(_fused_block, block, kind, x)
    with random_adapters(layers):
        return agree(fused, partial(block.forward, x), inputs, rounding_for(layers, dtype))


def _fused_block(block: Any, kind: str, x: Tensor) -> Any:
    if x.ndim < 2 or not x.numel() or is_decoding(x):
        return type(block).forward(block, x)
    projections, tensors = projections_of(_layers_of(block), x)
    now = current_pass.get()
    call = _Call(projections, kind, block.gate_proj.out_features, now.tile_tokens if now else 0)
    unfinished: list[Callable[[Tensor], None]] = []
    output = _FeedForward.apply(x, call, unfinished, *tensors)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        unfinished.pop()(output.detach().flatten(0, -2))
    return output
