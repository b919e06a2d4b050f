"""The arithmetic of a gated feed-forward block, forward and backward, on (tokens, hidden) matrices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.products import ALL_ROWS, TENSORS_PER_LAYER, Gradients, Products
from ftlaunch.compute.proving import is_close

ACTIVATIONS = ("silu", "tanh", "none")
"""SiLU, and GELU by its `approximate`."""
INNER_TENSORS = 2 * TENSORS_PER_LAYER
"""Those of the gate and up projections, which come before those of the down projection."""


def _activated(gate: Tensor, kind: str) -> Tensor:
    return torch.nn.functional.silu(gate) if kind == "silu" else torch.nn.functional.gelu(gate, approximate=kind)


def activation_of(function: Any, device: torch.device) -> str | None:
    """Returns which of `ACTIVATIONS` a module computes."""
    if list(function.parameters()):
        return None
    sample = torch.linspace(-6, 6, 97, device=device)
    try:
        result = function(sample)
    except TypeError:  # It takes both halves of the block, so it is no plain activation.
        return None
    return next((kind for kind in ACTIVATIONS if is_close(_activated(sample, kind), result, 1e-6)), None)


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
class GatedBlock:
    """Computes a block in plain torch, on any device."""

    inner: Products
    """The gate and up projections."""
    outer: Products
    """The down projection."""
    kind: str
    width: int

    def states(self, x: Tensor, rows: slice = ALL_ROWS) -> tuple[Tensor, list[Any]]:
        """Returns the input of the down projection, and the states that the backward pass needs."""
        gate = x.new_empty(len(x), self.width)
        up = torch.empty_like(gate)
        inner_low_rank = self.inner.low_rank(x, rows)
        self.inner.forward(x, inner_low_rank, [gate, up])
        product = gated(gate, up, self.kind)
        return product, [gate, up, inner_low_rank, self.outer.low_rank(product, rows)]

    def finish(self, product: Tensor, states: list[Any], output: Tensor) -> None:
        """Writes the block's result into `output`."""
        self.outer.forward(product, states[-1], [output])

    def backward(
        self,
        upstream: Tensor,
        x: Tensor,
        states: list[Any],
        to_x: Any,
        is_trained: Sequence[bool],
        rows: slice = ALL_ROWS,
    ) -> Gradients:
        """Writes the gradient of `x` into `to_x`, if that is given. Returns those of the layers' tensors."""
        gate, up, inner_low_rank, outer_low_rank = states
        to_product = torch.empty_like(gate)
        to_outer_layer = self.outer.backward([upstream], outer_low_rank, to_product, rows)
        product, to_gate, to_up = gated_backward(to_product, gate, up, self.kind)
        to_outer = to_outer_layer(product, is_trained[INNER_TENSORS:])
        del product, to_outer_layer
        return self.inner.backward([to_gate, to_up], inner_low_rank, to_x, rows)(x, is_trained) + to_outer

    def forward_in_tiles(self, x: Tensor, tile_tokens: int, output: Tensor) -> None:
        block = self._unpacked()
        for rows in _tiles(len(x), tile_tokens):
            block.finish(*block.states(x[rows], rows), output[rows])

    def backward_in_tiles(
        self, upstream: Tensor, x: Tensor, tile_tokens: int, to_x: Any, is_trained: Sequence[bool]
    ) -> Gradients:
        """Like `backward`, but makes each tile's states again. The tiles' gradients are added up in fp32."""
        block = self._unpacked()
        sums: Gradients = []
        for rows in _tiles(len(x), tile_tokens):
            states = block.states(x[rows], rows)[1]
            gradients = block.backward(
                upstream[rows], x[rows], states, None if to_x is None else to_x[rows], is_trained, rows
            )
            if not sums:
                sums = [each if each is None or len(x) <= tile_tokens else each.float() for each in gradients]
            elif present := [each for each in gradients if each is not None]:
                torch._foreach_add_([each for each in sums if each is not None], present)
                del present
            del states, gradients
        return sums

    def _unpacked(self) -> Self:
        return replace(self, inner=self.inner.unpacked(), outer=self.outer.unpacked())


def _tiles(tokens: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, tokens, size)]


class TritonGatedBlock(GatedBlock):
    """Computes a frozen block with three like adapters, whose wide products are inside `gate_kernels`."""

    def states(self, x: Tensor, rows: slice = ALL_ROWS) -> tuple[Tensor, list[Any]]:
        gate = x.new_empty(len(x), self.width)
        up = torch.empty_like(gate)
        self.inner.frozen().forward(x, None, [gate, up])
        inner_low_rank = self.inner.low_rank(x)
        product, outer_low_rank = self._middle(gate, up, inner_low_rank).forward()
        return product, [gate, up, inner_low_rank, outer_low_rank]

    def backward(
        self,
        upstream: Tensor,
        x: Tensor,
        states: list[Any],
        to_x: Any,
        is_trained: Sequence[bool],
        rows: slice = ALL_ROWS,
    ) -> Gradients:
        gate, up, inner_low_rank, outer_low_rank = states
        to_product = torch.empty_like(gate)
        self.outer.frozen().to_input([upstream], None, {}, to_product)
        through_down_b = self.outer.through_b([upstream])
        to_states, through_b, to_wide = self._middle(gate, up, inner_low_rank).backward(to_product, through_down_b)
        if to_x is not None:
            self.inner.to_input(to_states, through_b, {}, to_x)
        to_gate_b, to_up_b, to_down_a = to_wide
        to_gate_a, to_up_a = through_b.T.mm(x).float().chunk(2)
        to_down_b = self.outer.to_b(0, outer_low_rank, upstream).float()
        return [None, None, to_gate_a, to_gate_b, None, None, to_up_a, to_up_b, None, None, to_down_a, to_down_b]

    def _middle(self, gate: Tensor, up: Tensor, inner_low_rank: Any) -> Any:
        from ftlaunch.compute.gate_kernels import Gate  # Only torch's builds for GPUs come with Triton.

        gate_b, up_b = self.inner.bs
        return Gate(gate, up, inner_low_rank, gate_b, up_b, self.outer.a, self.inner.projections[0].scale, self.kind)
