"""The keys and values of the sequences that grow together: one preallocated slot for each."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

ALIGNMENT = 16
"""Of lengths. Attention's kernels on a GPU would copy a mask of any other."""
EMPTY = -1


@dataclass(frozen=True)
class CacheShape:
    layers: int
    heads: int
    key_width: int
    value_width: int
    dtype: torch.dtype


def aligned(length: int) -> int:
    return ALIGNMENT * math.ceil(length / ALIGNMENT)


class SlotCache:
    """A slot keeps what it holds when its sequence has finished, so that a later prompt can begin with that.

    Attributes:
        keys: (layers, slots, heads, capacity, width), as is `values`. Padding is written to the last position.
    """

    def __init__(self, shape: CacheShape, slots: int, device: torch.device) -> None:
        size = (shape.layers, slots, shape.heads, 0)
        self.slots = slots
        self.keys = torch.zeros(*size, shape.key_width, dtype=shape.dtype, device=device)
        self.values = torch.zeros(*size, shape.value_width, dtype=shape.dtype, device=device)
        self._tokens: NDArray[np.int32] = np.full((slots, 0), EMPTY, np.int32)

    @property
    def capacity(self) -> int:
        return self.keys.shape[3]

    def grow(self, length: int) -> None:
        """Makes room for sequences of this length. The tensors are new ones afterwards."""
        added = aligned(length + 1) - self.capacity
        self.keys = torch.nn.functional.pad(self.keys, (0, 0, 0, added))
        self.values = torch.nn.functional.pad(self.values, (0, 0, 0, added))
        self._tokens = np.pad(self._tokens, ((0, 0), (0, added)), constant_values=EMPTY)

    def length(self, slot: int) -> int:
        """Counts the tokens whose keys and values the slot holds."""
        return int(np.count_nonzero(self._tokens[slot] != EMPTY))

    def record(self, slot: int, tokens: list[int]) -> None:
        """Notes that the slot now holds these tokens, and no more."""
        self._tokens[slot, : len(tokens)] = tokens
        self._tokens[slot, len(tokens) :] = EMPTY

    def shared_lengths(self, tokens: list[int]) -> list[int]:
        """Returns, for each slot, how many of its first tokens are these."""
        is_same = self._tokens[:, : len(tokens)] == np.array(tokens, np.int32)
        return list(np.logical_and.accumulate(is_same, 1).sum(1).tolist())

    def take_beginning(self, slot: int, tokens: list[int]) -> int:
        """Gives a slot as many of these tokens as any slot holds, and returns their number."""
        shared = self.shared_lengths(tokens)
        length = max(shared)
        if length > shared[slot]:
            part = slice(shared[slot], length)
            for states in (self.keys, self.values):
                states[:, slot, :, part] = states[:, shared.index(length), :, part].clone()
        self.record(slot, tokens[:length])
        return length

    def swap(self, slot: int, other: int) -> None:
        if slot == other:
            return
        length = max(self.length(slot), self.length(other))
        for states in (self.keys, self.values):
            first, second = (states[:, each, :, :length].clone() for each in (slot, other))
            states[:, slot, :, :length] = second
            states[:, other, :, :length] = first
        self._tokens[[slot, other]] = self._tokens[[other, slot]]
