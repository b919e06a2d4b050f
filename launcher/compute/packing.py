"""Several examples in one row, with no padding, and with the tokens of a shared beginning computed once.

Every layer but attention treats tokens one by one, so it runs on the distinct tokens. This module lays the row out, on
the host, in the forms that the kernels of `packed_attention.py` need.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftlaunch.compute.attention_calls import Call, attention_calls
from ftlaunch.compute.block_attention import Block
from ftlaunch.compute.limits import BLOCK_QUERIES
from ftlaunch.compute.passes import upload

Tokens = NDArray[np.int64]
LEAST_SHARED = 0.05
"""A GPU shares beginnings only if they are this much of the tokens: it then gathers keys and values in every layer."""


@dataclass(frozen=True)
class Spans:
    """One call of variable-length attention: each example asks with its own tokens, and sees all of its tokens."""

    queries: int
    keys: slice
    """Among the examples' tokens, one example after another."""
    query_edges: Tensor
    key_edges: Tensor
    most_queries: int
    most_keys: int


def _shared_beginnings(sequences: Sequence[Tokens]) -> dict[int, int]:
    """Sorts the examples, and counts the tokens that each has in common with the one before: no other has more."""
    order = sorted(range(len(sequences)), key=lambda each: sequences[each].tobytes())
    shared = {order[0]: 0}
    for previous, row in pairwise(order):
        common = min(len(sequences[row]), len(sequences[previous]))
        shared[row] = int(np.cumprod(sequences[row][:common] == sequences[previous][:common]).sum())
    return shared


class Packing:
    def __init__(self, sequences: Sequence[Tokens], device: torch.device, attention: str = "side by side") -> None:
        self.device = device
        self.attention = attention
        self.places: list[Tokens] = [np.arange(0)] * len(sequences)
        """Where each example's tokens are in the row."""
        self._shared = _shared_beginnings(sequences)
        """For each example, in the row's order, how many tokens it takes from the one before."""
        if attention != "blocks" and sum(self._shared.values()) < LEAST_SHARED * sum(map(len, sequences)):
            self._shared = dict.fromkeys(sorted(self._shared, key=lambda row: -len(sequences[row])), 0)
        self._blocks: dict[int | None, list[Block]] = {}
        self._spans: dict[float, list[Spans]] = {}
        size = 0
        previous = 0
        for row, shared in self._shared.items():
            own = np.arange(size, size + len(sequences[row]) - shared)
            self.places[row] = np.concatenate([self.places[previous][:shared], own])
            size = size + len(own)
            previous = row
        self.tokens = self.in_row(sequences)
        self.positions = self.in_row([np.arange(len(each)) for each in sequences])

    def in_row(self, values: Sequence[Tokens]) -> Tokens:
        """From a value for each token of each example, to one for each place in the row."""
        return np.concatenate([values[row][shared:] for row, shared in self._shared.items()])

    @cached_property
    def _asking(self) -> list[int]:
        """The examples that have tokens of their own, in the row's order."""
        return [row for row, shared in self._shared.items() if shared < len(self.places[row])]

    @cached_property
    def key_places(self) -> Tensor | None:
        """The places of the examples' tokens, one example after another. None where that is the row itself."""
        places = np.concatenate([self.places[row] for row in self._asking])
        return None if len(places) == len(self.tokens) else upload(places, self.device)

    def spans(self, examples_at_once: float) -> list[Spans]:
        """Returns the calls of variable-length attention, for a GPU with so many multiprocessors for each head."""
        if examples_at_once not in self._spans:
            keys = [len(self.places[row]) for row in self._asking]
            queries = [count - self._shared[row] for row, count in zip(self._asking, keys, strict=True)]
            self._spans[examples_at_once] = list(map(self._spans_of, attention_calls(queries, keys, examples_at_once)))
        return self._spans[examples_at_once]

    def _spans_of(self, call: Call) -> Spans:
        return Spans(
            queries=sum(call.queries),
            keys=slice(call.first_key, call.first_key + sum(call.keys)),
            query_edges=upload(np.cumsum([0, *call.queries], dtype=np.int32), self.device),
            key_edges=upload(np.cumsum([0, *call.keys], dtype=np.int32), self.device),
            most_queries=max(call.queries),
            most_keys=max(call.keys),
        )

    @cached_property
    def side_by_side(self) -> tuple[Tensor, Tensor]:
        """The places of (examples, longest), padded; and for each place of the row, where it is among those."""
        longest = max(map(len, self.places))
        # The filler is spread over the row: a deterministic backward pass adds the gradients of one place in turn.
        is_filler = np.arange(longest) >= np.array([[len(each)] for each in self.places])
        gather = np.empty(is_filler.shape, dtype=np.int64)
        gather[~is_filler] = np.concatenate(self.places)
        gather[is_filler] = np.arange(is_filler.sum()) % len(self.tokens)
        scatter = self.in_row([row * longest + np.arange(len(each)) for row, each in enumerate(self.places)])
        return upload(gather, self.device), upload(scatter, self.device)

    @cached_property
    def _ends(self) -> Tokens:
        """For each place, where the tokens that continue it end. Only those see it."""
        ends = np.zeros_like(self.tokens)
        size = 0
        for row, shared in self._shared.items():
            size += len(self.places[row]) - shared
            ends[self.places[row]] = size
        return ends

    def blocks(self, window: int | None) -> list[Block]:
        if window not in self._blocks:
            self._blocks[window] = [self._block(*span, window) for span in pairwise(self._block_edges())]
        return self._blocks[window]

    def _block_edges(self) -> list[int]:
        """Returns where the blocks begin and end. A long example is cut evenly, and short ones share a block."""
        cuts = []
        for start, stop in pairwise([0, *np.unique(self._ends).tolist()]):
            pieces = math.ceil((stop - start) / BLOCK_QUERIES)
            cuts += [start + (stop - start) * (piece + 1) // pieces for piece in range(pieces)]
        edges = [0]
        for cut, following in pairwise(cuts):
            if following - edges[-1] > BLOCK_QUERIES:
                edges.append(cut)
        return [*edges, cuts[-1]]

    def _block(self, start: int, stop: int, window: int | None) -> Block:
        queries = np.arange(start, stop)[:, None]
        keys = np.flatnonzero(self._ends[:stop] > start)
        sees = (keys <= queries) & (queries < self._ends[keys])
        if window:
            sees &= self.positions[queries] - self.positions[keys] < window
        seen = sees.any(0)
        mask = np.where(sees.compress(seen, 1), np.float32(0), np.float32("-inf"))
        return Block(slice(start, stop), torch.from_numpy(keys[seen]), torch.from_numpy(mask)[:, None])
