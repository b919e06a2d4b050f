"""The order of an epoch's examples. Stored runs depend on every bit of it."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from ftlaunch.data.summary import Order

LARGEST_TABLE = 2**16
ROUNDS = 8


def order_for(examples: int) -> Order:
    return "table" if examples <= LARGEST_TABLE else "computed"


def examples_at(order: Order, seed: int, epoch: int, examples: int, places: Iterable[int]) -> list[int]:
    """Returns the examples that have these places in an epoch."""
    if order == "table":
        table = _table(seed, epoch, examples)
        return [int(table[place]) for place in places]
    key = xxhash.xxh3_64_intdigest(f"{seed} {epoch}".encode())
    return [_permuted(place, examples, key) for place in places]


@lru_cache(maxsize=2)
def _table(seed: int, epoch: int, examples: int) -> NDArray[np.int64]:
    # RandomState's stream is frozen across numpy versions, so a run keeps its order through an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(examples)


def _permuted(number: int, count: int, key: int) -> int:
    """Permutes `range(count)` with a Feistel network over the next power of four.

    A result beyond the range is permuted again, until it falls within. That takes at most four tries on average.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left = number >> bits
        right = number & mask
        for stage in range(ROUNDS):
            scrambled = xxhash.xxh3_64_intdigest((right * ROUNDS + stage).to_bytes(8, "little"), key)
            left, right = right, left ^ (scrambled & mask)
        number = left << bits | right
        if number < count:
            return number
