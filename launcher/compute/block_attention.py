"""Attention over a packed row, one block of queries at a time, for CPUs.

There SDPA's backward pass is three times slower than plain matrix products, and it would compute padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftlaunch.compute.limits import MOST_KEPT_KEYS


@dataclass(frozen=True)
class Block:
    queries: slice
    keys: Tensor
    """The places in the row that any of these queries may see."""
    mask: Tensor
    """(queries, 1, keys): 0 where a query sees a key, and minus infinity elsewhere."""


def block_attention(query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
    """Attends in blocks: from (heads, tokens, width), with fewer heads for grouped keys, to (tokens, heads, width)."""
    grouped = torch.unflatten(query, 0, (len(key), -1)).transpose(1, 2)
    states = grouped.to(value.dtype), key.to(value.dtype).contiguous(), value.contiguous()
    with torch.autocast("cpu", enabled=False):
        output: Tensor = _BlockAttention.apply(*states, blocks, scale)  # type: ignore[no-untyped-call]
    return output.flatten(1, 2)


def one_token_attention(query: Tensor, key: Tensor, value: Tensor, sees: Tensor | None, scale: float) -> Tensor:
    """Attends with one query, for sampling: from (sequences, heads, tokens, width) to (sequences, 1, heads, width)."""
    with torch.autocast("cpu", enabled=False):
        grouped = torch.unflatten(query[:, :, 0], 1, (key.shape[1], -1))
        scores = grouped.float().mul(scale) @ key.float().mT
        weights = (scores if sees is None else scores.masked_fill(~sees, -torch.inf)).softmax(-1)
        return (weights @ value.float()).flatten(1, 2)[:, None].to(value.dtype)


def _probabilities(query: Tensor, key: Tensor, block: Block, scale: float) -> Tensor:
    # Scores stay in fp32, as in SDPA: some models' are in the hundreds, where bf16 has no fractions.
    scores = query.float().bmm(key.float().mul(scale).mT)
    torch.unflatten(scores, 1, (len(block.mask), -1)).add_(block.mask)
    return scores.softmax(-1).to(query.dtype)


class _BlockAttention(torch.autograd.Function):
    """`query` is (key heads, tokens, group, width): the heads that share a key head are one matrix."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, blocks: Sequence[Block], scale: float) -> Tensor:
        heads, tokens, group, _ = query.shape
        output = value.new_empty(tokens, heads, group, value.shape[-1])
        kept = []
        for block in blocks:
            queries = query[:, block.queries].flatten(1, 2)
            keys = key.index_select(1, block.keys)
            weights = _probabilities(queries, keys, block, scale)
            attended = weights.bmm(value.index_select(1, block.keys))
            output[block.queries] = torch.unflatten(attended, 1, (-1, group)).transpose(0, 1)
            kept.append(weights if len(block.keys) <= MOST_KEPT_KEYS else None)
        ctx.save_for_backward(query, key, value, *kept)
        ctx.blocks = blocks
        ctx.scale = scale
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        query, key, value, *kept = ctx.saved_tensors
        to_query = torch.empty_like(query)
        to_key, to_value = (torch.zeros(each.shape, dtype=torch.float32) for each in (key, value))
        for block, weights in zip(ctx.blocks, kept, strict=True):
            queries = query[:, block.queries].flatten(1, 2)
            keys = key.index_select(1, block.keys)
            if weights is None:
                weights = _probabilities(queries, keys, block, ctx.scale)
            gradient = upstream[block.queries].transpose(0, 1).flatten(1, 2)
            to_weights = gradient.bmm(value.index_select(1, block.keys).mT)
            to_scores = torch.ops.aten._softmax_backward_data(to_weights, weights, -1, weights.dtype)
            to_query[:, block.queries] = torch.unflatten(to_scores.bmm(keys), 1, (len(block.mask), -1))
            to_key.index_add_(1, block.keys, to_scores.mT.bmm(queries).float())
            to_value.index_add_(1, block.keys, weights.mT.bmm(gradient).float())
        return to_query.mul_(ctx.scale), to_key.mul_(ctx.scale), to_value, None, None
