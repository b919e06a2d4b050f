"""Decides which rows are used, held out or repeated. Pure functions of arrays with an entry per row."""

import numpy as np
from numpy.typing import NDArray

from ftlaunch.data.row_keys import Keys

RowNumbers = NDArray[np.int64]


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


def grouping(rows: RowNumbers, levels: list[Keys], count: int) -> Keys:
    """The first of these keys by which most of `count` rows can be held out in whole groups.

    Rows that begin alike belong on one side. But where a few prompts have many answers each, that leaves too little,
    and only identical rows are kept together.
    """
    return next((keys for keys in levels if 2 * len(hold_out(rows, keys, count)) > count), levels[-1])


def hold_out(rows: RowNumbers, keys: Keys, count: int) -> RowNumbers:
    """Up to `count` of `rows`: the groups with the lowest keys, each whole. Neither order nor seed has a say."""
    chosen = []
    for key, size in zip(*np.unique(keys[rows], return_counts=True), strict=True):
        if count <= 0:
            break
        if size <= count:
            chosen.append(key)
            count -= int(size)
    return rows[np.isin(keys[rows], np.array(chosen, np.uint64))]


def shares(total: int, weights: list[float]) -> list[int]:
    """`total` divided by weight, in whole numbers that add up to it."""
    edges = np.rint(np.cumsum([0.0, *weights]) / sum(weights) * total)
    return [int(share) for share in np.diff(edges)]


def resample(rows: RowNumbers, count: int, seed: int) -> RowNumbers:
    """`count` of `rows`, each as often as any other, give or take one."""
    return np.resize(shuffled(rows, seed, 2), count) if len(rows) else rows
