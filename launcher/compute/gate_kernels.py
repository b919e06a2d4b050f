"""Triton kernels for the wide middle of a feed-forward block, with the adapters' products inside them.

An adapter's product is so narrow that its whole cost is reading or writing the wide states. Here all of those that
touch `gate`, `up` or their product are computed while a tile of them is in registers. That leaves 8 passes over the
states of the 18 that separate products take.

No atomic additions are used and nothing is tuned by timing, so results repeat bit for bit. Each program writes its own
partial sums, and torch adds them up.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PROGRAMS = 768
"""About so many are launched: a few for each multiprocessor."""
LAUNCH = {"num_warps": 8, "num_stages": 3}
LEAST_RANK = 16
"""Of a product on tensor cores. Smaller ranks are padded with zeros."""


@triton.jit
def _activated(gate, KIND: tl.constexpr):
    """Returns the activation and its slope."""
    if KIND == "silu":
        share = tl.sigmoid(gate)
        share_slope = share * (1 - share)
    elif KIND == "tanh":
        share = tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
        share_slope = share * (1 - share) * 1.5957691216057308 * (1 + 0.134145 * gate * gate)
    else:
        share = 0.5 + 0.5 * tl.erf(0.7071067811865476 * gate)
        share_slope = 0.3989422804014327 * tl.exp(-0.5 * gate * gate)
    return gate * share, share + gate * share_slope


@triton.jit
def _places(rows, columns, row_count, column_count, row_step):
    """Returns the offsets of a tile in a matrix, and which of them lie inside it."""
    offsets = rows[:, None].to(tl.int64) * row_step + columns[None, :]
    return offsets, (rows[:, None] < row_count) & (columns[None, :] < column_count)


@triton.jit
def _tile(matrix, rows, columns, row_count, column_count, row_step):
    offsets, is_inside = _places(rows, columns, row_count, column_count, row_step)
    return tl.load(matrix + offsets, is_inside, other=0)


@triton.jit
def _store(matrix, values, rows, columns, row_count, column_count, row_step):
    offsets, is_inside = _places(rows, columns, row_count, column_count, row_step)
    tl.store(matrix + offsets, values, is_inside)


@triton.jit(do_not_specialize=["tokens", "steps"])
def gate_forward(
    gates,
    ups,
    inner_low_rank,
    gate_b,
    up_b,
    down_a,
    products,
    outer_parts,
    scale,
    tokens,
    steps,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    KIND: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One program takes a block of tokens through `steps` blocks of columns."""
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)
    part = tl.program_id(1)
    ranks = tl.arange(0, PADDED_RANK)
    gate_low = _tile(inner_low_rank, rows, ranks, tokens, RANK, 2 * RANK)
    up_low = _tile(inner_low_rank + RANK, rows, ranks, tokens, RANK, 2 * RANK)
    outer = tl.zeros((TOKENS, PADDED_RANK), tl.float32)
    for step in range(steps):
        columns = (part * steps + step) * COLUMNS + tl.arange(0, COLUMNS)
        gate = _tile(gates, rows, columns, tokens, WIDTH, WIDTH).to(tl.float32)
        gate += scale * tl.dot(gate_low, tl.trans(_tile(gate_b, columns, ranks, WIDTH, RANK, RANK)))
        up = _tile(ups, rows, columns, tokens, WIDTH, WIDTH).to(tl.float32)
        up += scale * tl.dot(up_low, tl.trans(_tile(up_b, columns, ranks, WIDTH, RANK, RANK)))
        activated, _ = _activated(gate, KIND)
        product = (activated * up).to(gate_low.dtype)
        _store(products, product, rows, columns, tokens, WIDTH, WIDTH)
        outer = tl.dot(product, tl.trans(_tile(down_a, ranks, columns, RANK, WIDTH, WIDTH)), outer)
    _store(outer_parts + part.to(tl.int64) * tokens * RANK, outer, rows, ranks, tokens, RANK, RANK)


@triton.jit(do_not_specialize=["tokens", "steps"])
def gate_backward(
    gates,
    ups,
    inner_low_rank,
    gate_b,
    up_b,
    down_a,
    through_down_b,
    to_products,
    to_gates,
    to_ups,
    through_b_parts,
    adapter_parts,
    scale,
    tokens,
    steps,
    WIDTH: tl.constexpr,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    KIND: tl.constexpr,
    TOKENS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """One program takes a block of columns through `steps` blocks of tokens. Its tiles are (columns, tokens)."""
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    part = tl.program_id(1)
    ranks = tl.arange(0, PADDED_RANK)
    gate_factor = _tile(gate_b, columns, ranks, WIDTH, RANK, RANK)
    up_factor = _tile(up_b, columns, ranks, WIDTH, RANK, RANK)
    down_factor = tl.trans(_tile(down_a, ranks, columns, RANK, WIDTH, WIDTH))
    to_gate_b = tl.zeros((COLUMNS, PADDED_RANK), tl.float32)
    to_up_b = tl.zeros((COLUMNS, PADDED_RANK), tl.float32)
    to_down_a = tl.zeros((COLUMNS, PADDED_RANK), tl.float32)
    through_b = through_b_parts + tl.program_id(0).to(tl.int64) * tokens * 2 * RANK
    for step in range(steps):
        rows = (part * steps + step) * TOKENS + tl.arange(0, TOKENS)
        gate_low = _tile(inner_low_rank, rows, ranks, tokens, RANK, 2 * RANK)
        up_low = _tile(inner_low_rank + RANK, rows, ranks, tokens, RANK, 2 * RANK)
        through_down = _tile(through_down_b, rows, ranks, tokens, RANK, RANK)
        gate = tl.trans(_tile(gates, rows, columns, tokens, WIDTH, WIDTH)).to(tl.float32)
        gate += scale * tl.dot(gate_factor, tl.trans(gate_low))
        up = tl.trans(_tile(ups, rows, columns, tokens, WIDTH, WIDTH)).to(tl.float32)
        up += scale * tl.dot(up_factor, tl.trans(up_low))
        to_product = tl.trans(_tile(to_products, rows, columns, tokens, WIDTH, WIDTH)).to(tl.float32)
        to_product += tl.dot(down_factor, tl.trans(through_down))

        activated, slope = _activated(gate, KIND)
        to_gate = (to_product * up * slope).to(gate_low.dtype)
        to_up = (to_product * activated).to(gate_low.dtype)
        _store(to_gates, tl.trans(to_gate), rows, columns, tokens, WIDTH, WIDTH)
        _store(to_ups, tl.trans(to_up), rows, columns, tokens, WIDTH, WIDTH)

        to_down_a = tl.dot((activated * up).to(gate_low.dtype), through_down, to_down_a)
        to_gate_b = tl.dot(to_gate, gate_low, to_gate_b)
        to_up_b = tl.dot(to_up, up_low, to_up_b)
        _store(through_b, scale * tl.dot(tl.trans(to_gate), gate_factor), rows, ranks, tokens, RANK, 2 * RANK)
        _store(through_b + RANK, scale * tl.dot(tl.trans(to_up), up_factor), rows, ranks, tokens, RANK, 2 * RANK)
    sums = adapter_parts + part * 3 * WIDTH * RANK
    _store(sums, scale * to_gate_b, columns, ranks, WIDTH, RANK, RANK)
    _store(sums + WIDTH * RANK, scale * to_up_b, columns, ranks, WIDTH, RANK, RANK)
    _store(sums + 2 * WIDTH * RANK, tl.trans(to_down_a), ranks, columns, RANK, WIDTH, WIDTH)


@dataclass(frozen=True)
class Gate:
    """The middle of one block, for some tokens. All tensors are contiguous, and the three adapters have one rank."""

    gate: Tensor
    up: Tensor
    """Both are the frozen weights' results, without their adapters'."""
    inner_low_rank: Tensor
    """The block's input times the A of `gate`, and beside it that of `up`."""
    gate_b: Tensor
    up_b: Tensor
    down_a: Tensor
    scale: float
    kind: str

    def forward(self) -> tuple[Tensor, Tensor]:
        """Returns `activation(gate) * up`, and that times the down projection's A."""
        tokens, width = self.gate.shape
        tuning = {"TOKENS": 64, "COLUMNS": 64 if len(self.down_a) <= LEAST_RANK else 32}
        grid, steps = _grid(triton.cdiv(tokens, tuning["TOKENS"]), triton.cdiv(width, tuning["COLUMNS"]))
        product = torch.empty_like(self.gate)
        parts = self.gate.new_empty(grid[1], tokens, len(self.down_a))
        self._launch(gate_forward[grid], [product, parts], steps, tuning)
        return product, parts.sum(0)

    def backward(self, to_product: Tensor, through_down_b: Tensor) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Takes the product's gradient through the frozen weight, and the block's gradient times the down adapter's B.

        Returns:
            The gradients of `gate` and `up`; those times their adapters' scaled B, side by side; and in fp32 the
            gradients of `gate_b`, `up_b` and `down_a`.
        """
        tokens, width = self.gate.shape
        rank = len(self.down_a)
        # Larger blocks would not fit an A100's registers.
        tuning = {"TOKENS": 32 if rank == LEAST_RANK else 16, "COLUMNS": 128 if rank <= LEAST_RANK else 64}
        grid, steps = _grid(triton.cdiv(width, tuning["COLUMNS"]), triton.cdiv(tokens, tuning["TOKENS"]))
        to_states = [torch.empty_like(self.gate), torch.empty_like(self.up)]
        through_b = self.gate.new_empty(grid[0], tokens, 2 * rank)
        parts = self.gate.new_empty(grid[1], 3, width, rank, dtype=torch.float32)
        self._launch(gate_backward[grid], [through_down_b, to_product, *to_states, through_b, parts], steps, tuning)
        to_gate_b, to_up_b, to_down_a = parts.sum(0)
        return to_states, through_b.sum(0), [to_gate_b, to_up_b, to_down_a.view(rank, width)]

    def _launch(self, kernel: Any, tensors: list[Tensor], steps: int, tuning: dict[str, int]) -> None:
        tokens, width = self.gate.shape
        rank = len(self.down_a)
        own = self.gate, self.up, self.inner_low_rank, self.gate_b, self.up_b, self.down_a
        kernel(
            *own, *tensors, float(self.scale), tokens, steps, width, rank, _padded(rank), self.kind, **tuning, **LAUNCH
        )


def _padded(rank: int) -> int:
    return int(max(LEAST_RANK, triton.next_power_of_2(rank)))


def _grid(blocks: int, looped_blocks: int) -> tuple[tuple[int, int], int]:
    """Shares each block's loop among several programs. Returns the grid, and each program's number of steps."""
    steps = triton.cdiv(looped_blocks, max(1, PROGRAMS // blocks))
    return (blocks, triton.cdiv(looped_blocks, steps)), steps
