"""How runs of formats 1 and 2 chose and cut their rows. Such a run needs it when its data is prepared again."""

from dataclasses import replace

import numpy as np

from ftlaunch.config.schema import Config
from ftlaunch.data.lengths import length_limit
from ftlaunch.data.readers.sources import Source
from ftlaunch.data.row_keys import Keys, KnownRows
from ftlaunch.data.scan import Scan
from ftlaunch.data.selection import RowNumbers, draw, held_out_count, resample, shares, shuffled
from ftlaunch.data.splitting import HELD_OUT, RowSplit, Splitter, split_rows
from ftlaunch.data.summary import DataSummary
from ftlaunch.model.shape import ModelShape

DEFAULT_MAX_LENGTH = 2048


def as_first_prepared(config: Config, shape: ModelShape, data: DataSummary) -> tuple[Config, Splitter]:
    """Returns the settings and the split that give a run's stored `data` again."""
    if data.split == split_by_position.__name__:
        return _with_default_cut(config, shape), split_by_position
    return config, split_rows


def _with_default_cut(config: Config, shape: ModelShape) -> Config:
    """Returns the config with the `data.max_length` at which those runs cut their examples."""
    wanted = replace(config.data, max_length=config.data.max_length or DEFAULT_MAX_LENGTH)
    tokens = length_limit(replace(config, data=wanted), shape).tokens
    return replace(config, data=replace(config.data, max_length=tokens))


def split_by_position(
    config: Config, scan: Scan, sources: list[Source], eval_sources: list[Source], _earlier: KnownRows
) -> RowSplit:
    """Splits the rows by their numbers and `train.seed`."""
    data = config.data
    seed = config.train.seed
    training = [scan.good_rows(source) for source in sources]
    available = np.concatenate(training)
    total = min(len(available), data.limit or len(available))
    is_weighted = any(source.weight for source in sources)
    weights = [source.weight or 1.0 for source in sources]
    if is_weighted and data.limit:
        parts = zip(training, shares(total, weights), strict=True)
        rows = np.concatenate([draw(part, share, seed) for part, share in parts])
    else:
        rows = draw(available, data.limit, seed)

    eval_source = next(iter(eval_sources), None)  # Those runs had at most one.
    if eval_source:
        held_out = scan.good_rows(eval_source)
        if data.eval_size is not None:
            first = next(file.first_row for file in scan.files if file.source is eval_source)
            held_out = first + draw(held_out - first, held_out_count(data.eval_size, len(held_out)), seed)
    else:
        count = held_out_count(data.eval_size, len(rows))
        held_out = _whole_groups(rows, scan.prompts, count, seed)
        if 2 * len(held_out) <= count:
            held_out = _whole_groups(rows, scan.contents, count, seed)
        rows = np.setdiff1d(rows, held_out)
        total -= len(held_out)
    if is_weighted:
        parts = zip(training, shares(total, weights), strict=True)
        rows = np.concatenate([resample(np.intersect1d(part, rows), share, seed) for part, share in parts])

    uses = np.bincount(rows, minlength=len(scan.prompts))
    uses[held_out] = HELD_OUT
    seen = held_out[np.isin(scan.prompts[held_out], scan.prompts[rows])] if eval_source else held_out[:0]
    return RowSplit(uses, seen, KnownRows(scan.keys[rows].ravel(), scan.keys[held_out].ravel()))


def _whole_groups(rows: RowNumbers, keys: Keys, count: int, seed: int) -> RowNumbers:
    """Draws up to `count` of `rows`, such that rows with the same key are all drawn or none is."""
    groups, first, sizes = np.unique(keys[shuffled(rows, seed, 1)], return_index=True, return_counts=True)
    chosen = []
    for group in np.argsort(first):
        if sizes[group] <= count:
            chosen.append(group)
            count -= int(sizes[group])
    return rows[np.isin(keys[rows], groups[chosen])]
