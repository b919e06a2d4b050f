"""Several examples in one row, with no padding, and with the tokens of a shared beginning computed once.

Every layer but attention treats tokens one by one, so it runs on the distinct tokens. In attention no example can see
another: a GPU gathers whole examples side by side, and a CPU gives each block of queries its own keys.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AttentionInterface, AttentionMaskInterface

from ftlaunch.compute.block_attention import Block, block_attention, one_token_attention
from ftlaunch.compute.cuda_attention import lean_sdpa
from ftlaunch.compute.limits import BLOCK_QUERIES

ATTENTION = "ftlaunch_sdpa"
BLOCK_DEVICES = ("cpu",)
Tokens = NDArray[np.int64]
_is_packed = ContextVar("is_packed", default=False)


@dataclass(frozen=True)
class Packing:
    tokens: torch.Tensor
    """(1, distinct tokens)"""
    positions: torch.Tensor
    places: Tokens
    """(examples, longest): where each example's tokens are in the row."""
    gather: torch.Tensor
    """`places`, flat and on the device."""
    scatter: torch.Tensor
    """For each token of the row, its first place in `gather`."""
    ends: Tokens
    """For each token of the row, where the tokens that continue it end. Only those see it."""
    _blocks: dict[int | None, list[Block]] = field(default_factory=dict)

    def blocks(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            self._blocks[window] = [self._block(*span, window) for span in pairwise(self._block_edges())]
        return self._blocks[window]

    def _block_edges(self) -> list[int]:
        """Returns where the blocks begin and end. A long example is cut evenly, and short ones share a block."""
        cuts = []
        for start, stop in pairwise([0, *np.unique(self.ends).tolist()]):
            pieces = math.ceil((stop - start) / BLOCK_QUERIES)
            cuts += [start + (stop - start) * (piece + 1) // pieces for piece in range(pieces)]
        edges = [0]
        for cut, following in pairwise(cuts):
            if following - edges[-1] > BLOCK_QUERIES:
                edges.append(cut)
        return [*edges, cuts[-1]]

    def _block(self, start: int, stop: int, window: int | None) -> Block:
        queries, keys = np.arange(start, stop)[:, None], np.flatnonzero(self.ends[:stop] > start)
        sees = (keys <= queries) & (queries < self.ends[keys])
        if window:
            positions = self.positions[0].numpy()
            sees &= positions[queries] - positions[keys] < window
        seen = sees.any(0)
        mask = np.where(sees.compress(seen, 1), np.float32(0), np.float32("-inf"))
        return Block(slice(start, stop), torch.from_numpy(keys[seen]), torch.from_numpy(mask)[:, None])


def pack(sequences: Sequence[Tokens], device: torch.device) -> Packing:
    longest = max(map(len, sequences))
    places = np.zeros((len(sequences), longest), dtype=np.int64)
    ends = np.zeros(sum(map(len, sequences)), dtype=np.int64)
    tokens, positions, first_places = [], [], []
    size, previous = 0, None
    # In sorted order, an example shares its longest beginning with the one before it.
    for row in sorted(range(len(sequences)), key=lambda each: sequences[each].tobytes()):
        sequence, shared = sequences[row], 0
        if previous is not None:
            common = min(len(sequence), len(sequences[previous]))
            shared = int(np.cumprod(sequence[:common] == sequences[previous][:common]).sum())
            places[row, :shared] = places[previous, :shared]
        own = np.arange(shared, len(sequence))
        places[row, own] = size + own - shared
        tokens.append(sequence[shared:])
        positions.append(own)
        first_places.append(row * longest + own)
        size, previous = size + len(own), row
        ends[places[row, : len(sequence)]] = size

    def joined(parts: Sequence[Tokens]) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(device)

    gather, scatter = joined(list(places)), joined(first_places)
    return Packing(joined(tokens)[None], joined(positions)[None], places, gather, scatter, ends[:size])


def _attend(
    module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    packing: Packing | None = options.pop("packing", None)
    is_plain_faster = query.device.type in BLOCK_DEVICES and not options.get("dropout")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    if packing is None:
        if is_plain_faster and query.shape[2] == 1 and (mask is None or mask.dtype == torch.bool):
            return one_token_attention(query, key, value, mask, scale), None
        return lean_sdpa(module, query, key, value, mask, **options)
    mask, window = None, options.get("sliding_window")
    if is_plain_faster:
        query, key, value = query.squeeze(0), key.squeeze(0), value.squeeze(0)
        return block_attention(query, key, value, packing.blocks(window), scale)[None], None
    examples, longest = packing.places.shape
    if window and longest > window:
        mask = torch.ones(1, 1, longest, longest, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    if examples == 1:
        return lean_sdpa(module, query, key, value, mask, **options)

    def side_by_side(states: torch.Tensor) -> torch.Tensor:
        # The filler after a short example needs no mask: attention is causal, and its output is dropped.
        rows = states.squeeze(0).transpose(0, 1).index_select(0, packing.gather.to(states.device))
        return torch.unflatten(rows, 0, (examples, longest)).transpose(1, 2)

    output, _ = lean_sdpa(module, side_by_side(query), side_by_side(key), side_by_side(value), mask, **options)
    return output.flatten(0, 1).index_select(0, packing.scatter.to(output.device))[None], None


@contextmanager
def without_masks() -> Iterator[None]:
    """Keeps transformers from building a mask in a packed pass. A sliding window's would be the whole row, squared."""
    token = _is_packed.set(True)
    try:
        yield
    finally:
        _is_packed.reset(token)


def _mask(**options: Any) -> Any:
    return None if _is_packed.get() else AttentionMaskInterface()["sdpa"](**options)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _mask)
