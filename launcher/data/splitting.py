"""Divides the checked rows into those that are trained on and those that are held out."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from ftlaunch.config.schema import Config
from ftlaunch.data.readers.sources import Source
from ftlaunch.data.row_keys import Keys, KnownRows
from ftlaunch.data.scan import Scan
from ftlaunch.data.selection import RowNumbers, draw, grouping, held_out_count, hold_out, resample, shares
from ftlaunch.findings import Finding, error, note

HELD_OUT = -1


@dataclass
class RowSplit:
    uses: RowNumbers
    """For each row, how often it is trained on, or `HELD_OUT`."""
    seen: RowNumbers
    """The held-out rows that are trained on as well, here or in an earlier stage."""
    known: KnownRows
    """What a model has met once it is trained on this split."""
    findings: list[Finding] = field(default_factory=list)


Splitter = Callable[[Config, Scan, list[Source], list[Source], KnownRows], RowSplit]


def split_rows(
    config: Config, scan: Scan, sources: list[Source], eval_sources: list[Source], earlier: KnownRows
) -> RowSplit:
    """Splits the rows of `sources`, or holds out those of `eval_sources`. `earlier` is what the model has met."""
    findings: list[Finding] = []
    sampled = [_sample(scan.good_rows(source), source, config.train.seed) for source in sources]
    training = list(map(np.unique, sampled))
    available = np.concatenate([np.empty(0, np.int64), *training])
    total = min(len(available), config.data.limit or len(available))
    if eval_sources:
        keys = scan.prompts
        held_out = _rows_of_files(config, scan, eval_sources, is_alone=not sources)
    else:
        keys, held_out = _rows_by_content(config, scan, available, total, earlier, findings)
        total -= len(held_out)
        training = [np.setdiff1d(part, held_out) for part in training]

    uses = np.zeros(len(keys), dtype=np.int64)
    if any(source.weight for source in sources):
        weights = [source.weight or 1.0 for source in sources]
        for part, share in zip(training, shares(total, weights), strict=True):
            np.add.at(uses, resample(part, share, config.train.seed), 1)
        findings.append(_mix(sources, training, uses))
    else:
        uses[draw(np.setdiff1d(available, held_out), total, config.train.seed)] = 1
        for rows in sampled:
            uses[rows] *= np.bincount(rows)[rows]

    known = earlier.joined(KnownRows(scan.keys[uses > 0].ravel(), scan.keys[held_out].ravel()))
    uses[held_out] = HELD_OUT
    return RowSplit(uses, held_out[np.isin(keys[held_out], known.trained)], known, findings)


def _sample(rows: RowNumbers, source: Source, seed: int) -> RowNumbers:
    """Returns the rows that a source's `sample` draws. They repeat where it asks for more than there are."""
    size = source.settings.sample
    return resample(rows, int(size if size >= 1 else size * len(rows)), seed) if size else rows


def _rows_of_files(config: Config, scan: Scan, sources: list[Source], *, is_alone: bool) -> RowNumbers:
    """Draws the rows of held-out files by their content, so that neither their order nor the seed matters."""
    rows = np.concatenate([np.unique(_sample(scan.good_rows(source), source, 0)) for source in sources])
    if is_alone:
        count = config.data.limit
    else:
        count = None if config.data.eval_size is None else held_out_count(config.data.eval_size, len(rows))
    return np.sort(rows[np.argsort(scan.contents[rows], kind="stable")[:count]])


def _rows_by_content(
    config: Config, scan: Scan, rows: RowNumbers, total: int, earlier: KnownRows, findings: list[Finding]
) -> tuple[Keys, RowNumbers]:
    """Holds out some of the training rows. Returns the keys that keep duplicates together, and those rows."""
    count = held_out_count(config.data.eval_size, total)
    if count >= total > 0:
        message = f"data.eval_size holds out {count:,} of {total:,} rows, which leaves none to train on"
        findings.append(error("data_split", message, "lower it, or set data.eval_size=0"))
    keys = grouping(rows, [scan.openings, scan.prompts, scan.contents], count)
    usual = hold_out(rows, keys, count)
    unseen = rows[~np.isin(keys[rows], earlier.trained)]
    # Rows that were held out before stay so. Only the usual share of new rows joins them: the rest is to be learned.
    kept = hold_out(unseen[np.isin(keys[unseen], earlier.held_out)], keys, count)
    new = np.setdiff1d(np.intersect1d(usual, unseen), kept)
    held_out = np.union1d(kept, hold_out(new, keys, count - len(kept)))
    if not len(held_out):
        held_out = usual

    if len(held_out) < count < total:
        is_earlier = len(held_out) < len(usual)
        reason = "since an earlier stage trained on the others" if is_earlier else "to keep duplicates on one side"
        findings.append(note("data_split", f"{len(held_out):,} rows are held out, not {count:,}, {reason}"))
    return keys, held_out


def _mix(sources: list[Source], training: list[RowNumbers], uses: RowNumbers) -> Finding:
    parts = (
        f"{source.settings.path}: {uses[part].sum():,} examples from {len(part):,} rows"
        for source, part in zip(sources, training, strict=True)
    )
    return note("data_mix", f"mixed by weight: {'; '.join(parts)}")
