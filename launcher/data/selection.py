"""Decides from the seed which rows are used, held out or repeated. Pure functions of arrays with an entry per row."""

import numpy as np
from numpy.typing import NDArray

RowNumbers = NDArray[np.int64]
Keys = NDArray[np.uint64]


def mixed(values: Keys) -> Keys:
    """SplitMix64's finalizer. Stored runs depend on its bits."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    return values


def shuffled(rows: RowNumbers, seed: int, purpose: int) -> RowNumbers:
    """Shuffles by a hash, since numpy's generators may change between versions."""
    salted = rows.astype(np.uint64) + np.uint64((seed * 8 + purpose + 1) * 0x9E3779B97F4A7C15 % 2**64)
    return rows[np.argsort(mixed(salted), kind="stable")]


def draw(rows: RowNumbers, count: int | None, seed: int) -> RowNumbers:
    return rows if count is None or count >= len(rows) else np.sort(shuffled(rows, seed, 0)[:count])


def held_out_count(size: float | None, rows: int) -> int:
    if size is None:
        return min(rows // 10, 100)
    return max(1, round(size * rows)) if 0 < size < 1 else int(size)


def hold_out(rows: RowNumbers, prompts: Keys, contents: Keys, count: int, seed: int) -> RowNumbers:
    """Up to `count` of `rows`, such that rows with the same prompt are all held out or none are.

    Where a few prompts have many answers each, that leaves too little, and only identical rows are kept together.
    """
    held = _whole_groups(rows, prompts, count, seed)
    return held if 2 * len(held) > count else _whole_groups(rows, contents, count, seed)


def _whole_groups(rows: RowNumbers, keys: Keys, count: int, seed: int) -> RowNumbers:
    order = shuffled(rows, seed, 1)
    groups, first, sizes = np.unique(keys[order], return_index=True, return_counts=True)
    chosen = []
    for group in np.argsort(first):
        if count == 0:
            break
        if sizes[group] <= count:
            chosen.append(group)
            count -= int(sizes[group])
    return rows[np.isin(keys[rows], groups[chosen])]


def shares(total: int, weights: list[float]) -> list[int]:
    """`total` divided by weight, in whole numbers that add up to it."""
    edges = np.rint(np.cumsum([0.0, *weights]) / sum(weights) * total)
    return [int(share) for share in np.diff(edges)]


def resample(rows: RowNumbers, count: int, seed: int) -> RowNumbers:
    """`count` of `rows`, each as often as any other, give or take one."""
    return np.resize(shuffled(rows, seed, 2), count) if len(rows) else rows
