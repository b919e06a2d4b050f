"""Cuts a packed row into calls of variable-length FlashAttention.

To repeat bit for bit, its backward pass gives each example and head the same few thread blocks: together, about as many
as the GPU has multiprocessors. One long example among many short ones would leave most of the GPU idle, so it gets a
call of its own.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ftlaunch.compute.limits import MOST_QUERIES

LEAST_PAIRS = 2**19
"""An example with fewer pairs of a query and a key is done before the host has made another call."""
MOST_DELAY = 1.5
"""An example stays in a call that it makes at most so many times as long as an even spread of the work would."""


@dataclass(frozen=True)
class Call:
    queries: list[int]
    """How many each example has. They follow those of the call before."""
    keys: list[int]
    first_key: int


def attention_calls(queries: Sequence[int], keys: Sequence[int], examples_at_once: float) -> list[Call]:
    """Returns the calls for examples of these sizes. `examples_at_once` is the GPU's multiprocessors for each head."""
    calls = []
    pairs = [own * seen for own, seen in zip(queries, keys, strict=True)]
    is_huge = [own > MOST_QUERIES for own in queries]
    for start, stop in _runs(pairs, is_huge, 0, len(pairs), examples_at_once):
        first_key = sum(keys[:start])
        if not is_huge[start]:
            calls.append(Call(list(queries[start:stop]), list(keys[start:stop]), first_key))
            continue
        shared = keys[start] - queries[start]
        for done in range(0, queries[start], MOST_QUERIES):
            count = min(MOST_QUERIES, queries[start] - done)
            calls.append(Call([count], [shared + done + count], first_key))
    return calls


def _runs(
    pairs: list[int], is_huge: list[bool], start: int, stop: int, examples_at_once: float
) -> Iterator[tuple[int, int]]:
    """Yields the runs of neighbours that share a call."""
    if start == stop:
        return
    largest = max(range(start, stop), key=lambda example: (is_huge[example], pairs[example]))
    blocks = math.ceil(examples_at_once / (stop - start))
    even_share = sum(pairs[start:stop]) / examples_at_once
    is_starved = pairs[largest] >= LEAST_PAIRS and pairs[largest] / blocks > MOST_DELAY * even_share
    if is_starved or is_huge[largest]:
        yield from _runs(pairs, is_huge, start, largest, examples_at_once)
        yield largest, largest + 1
        yield from _runs(pairs, is_huge, largest + 1, stop, examples_at_once)
    else:
        yield start, stop
