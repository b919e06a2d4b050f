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

from ftlaunch.compute.block_attention import Block
from ftlaunch.compute.limits import BLOCK_QUERIES
from ftlaunch.compute.passes import upload

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class Spans:
    """For variable-length attention: each example asks with the tokens that are its own, and sees all of its tokens."""

    query_edges: Tensor
    key_edges: Tensor
    most_queries: int
    most_keys: int
    keys: Tensor | None
    """The places of the examples' tokens, one example after another. None where that is the row itself."""


class Packing:
    def __init__(self, sequences: Sequence[Tokens], device: torch.device, attention: str = "side by side") -> None:
        self.device = device
        self.attention = attention
        self.places: list[Tokens] = [np.arange(0)] * len(sequences)
        """Where each example's tokens are in the row."""
        self._shared: dict[int, int] = {}
        """For each example, in the row's order, how many tokens it takes from the one before."""
        self._blocks: dict[int | None, list[Block]] = {}
        size = 0
        previous = 0
        # In sorted order, an example shares its longest beginning with the one before it.
        for row in sorted(range(len(sequences)), key=lambda each: sequences[each].tobytes()):
            common = min(len(sequences[row]), len(self.places[previous]))
            shared = self._shared[row] = int(np.cumprod(sequences[row][:common] == sequences[previous][:common]).sum())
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
    def spans(self) -> Spans:
        rows = [row for row, shared in self._shared.items() if shared < len(self.places[row])]
        keys = [len(self.places[row]) for row in rows]
        queries = [count - self._shared[row] for row, count in zip(rows, keys, strict=True)]
        edges = (upload(np.cumsum([0, *counts], dtype=np.int32), self.device) for counts in (queries, keys))
        places = None if keys == queries else upload(np.concatenate([self.places[row] for row in rows]), self.device)
        return Spans(next(edges), next(edges), max(queries), max(keys), places)

    @cached_property
    def side_by_side(self) -> tuple[Tensor, Tensor]:
        """The places of (examples, longest), padded; and for each place of the row, where it is among those."""
        longest = max(map(len, self.places))
        gather = np.stack([np.pad(each, (0, longest - len(each))) for each in self.places])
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
