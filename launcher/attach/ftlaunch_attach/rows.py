"""Reads the script's data without changing what it will draw later."""

from __future__ import annotations

import copy
import hashlib
import random
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from .randomness import Randomness, is_same

IGNORED_LABEL = -100
MOST_TABLE_ROWS = 200_000
MOST_OTHER_ROWS = 2000
"""Of larger data, the checks read an evenly spaced sample."""
MOST_SECONDS = 60
"""For digesting all rows of a data set that computes them as they are asked for."""
BATCHES = 8
SHORT_ANSWER = 3
MEDIA = ("Image", "Audio", "Video")


@dataclass
class Rows:
    """What a pass over a data set found. Rows are counted from 1."""

    count: int | None = None
    """None for a stream, which cannot be read ahead."""
    digests: list[bytes] = field(default_factory=list)
    """Of each row in the sample."""
    whole_digest: str | None = None
    """Of all rows, where the sample does not cover them and they can be read in time."""
    highest_id: int = -1
    row_of_highest: int = 0
    empty_answers: list[int] = field(default_factory=list)
    has_end_token: bool = False

    def identity(self, name: str) -> dict[str, str]:
        identity = {name: f"{self.count} rows, {hashlib.blake2b(b''.join(self.digests), digest_size=8).hexdigest()}"}
        if self.whole_digest:
            identity[f"{name}/all"] = self.whole_digest
        return identity

    def notes(self) -> list[str]:
        if self.count is None:
            return ["the data is a stream, so its rows are not checked before they are trained on"]
        if self.whole_digest or len(self.digests) == self.count:
            return []
        return [f"the rows are slow to read, so a resume compares only {len(self.digests):,} of {self.count:,}"]


@dataclass
class Sample:
    """A few batches from all over the training data, as the script's collator makes them."""

    batches: list[Mapping[str, Any]] = field(default_factory=list)
    draws: bool = True
    """Making them drew random numbers, or could not be tried."""


@contextmanager
def undisturbed(thing: Any) -> Iterator[Any]:
    """Gives a copy of a data set or a collator whose random draws, own or global, leave no trace."""
    randomness = Randomness(thing=thing)
    before = randomness.capture()
    try:
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)
        yield copy.copy(thing)
    finally:
        randomness.restore(before)


def has_length(dataset: Any) -> bool:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    return hasattr(dataset, "__len__") and not is_stream and not isinstance(dataset, (dict, str))


def _spread(count: int, most: int) -> range:
    return range(0, count, max(1, -(-count // most)))


def scan(dataset: Any, tokenizer: Any) -> Rows:
    if not has_length(dataset):
        return Rows()
    rows = Rows(len(dataset))
    end_token = getattr(tokenizer, "eos_token_id", None)
    began = time.monotonic()
    with undisturbed(dataset) as twin:
        for place, row in _rows_of(twin):
            columns = _columns_of(row)
            rows.digests.append(hashlib.blake2b(_as_bytes(columns), digest_size=8).digest())
            if (ids := _integers(columns.get("input_ids"))) is None:
                continue
            rows.has_end_token = rows.has_end_token or end_token in ids
            if ids.max(initial=-1) > rows.highest_id:
                rows.highest_id = int(ids.max())
                rows.row_of_highest = place + 1
            if tokenizer and _has_empty_answer(columns, ids, tokenizer):
                rows.empty_answers.append(place + 1)
        seconds_for_all = (time.monotonic() - began) / max(1, len(rows.digests)) * len(dataset)
        if _is_table(twin):
            from .tables import table_digest  # It needs pyarrow, which comes with datasets.

            rows.whole_digest = table_digest(twin)
        elif len(rows.digests) < len(dataset) and (isinstance(twin, list) or seconds_for_all < MOST_SECONDS):
            rows.whole_digest = _whole_digest(twin)
    return rows


def _whole_digest(dataset: Any) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for place in range(len(dataset)):
        digest.update(_as_bytes(_columns_of(dataset[place])) + b"\n")
    return digest.hexdigest()


def _columns_of(row: Any) -> dict[str, Any]:
    return dict(row) if isinstance(row, Mapping) else {"": row}


def _is_table(dataset: Any) -> bool:
    return hasattr(dataset, "select_columns")


def sample_batches(trainer: Any) -> Sample:
    if not has_length(trainer.train_dataset):
        return Sample()
    size = trainer.args.per_device_train_batch_size
    with undisturbed(trainer.train_dataset) as dataset, undisturbed(trainer.data_collator) as collator:
        randomness = Randomness(dataset=dataset, collator=collator)
        before = randomness.capture()
        places = _spread(len(dataset), BATCHES * size)
        try:
            collate = trainer._get_collator_with_removed_columns(collator)
            groups = (places[start : start + size] for start in range(0, len(places), size))
            batches = [collate([dataset[place] for place in group]) for group in groups]
        except Exception:  # The script meets the same error in its first step, with its own traceback.
            return Sample()
        draws = not is_same(before, randomness.capture())
    return Sample([batch for batch in batches if isinstance(batch, Mapping)], draws)


def tokenizer_of(trainer: Any) -> Any:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    tokenizer = tokenizer or getattr(trainer.data_collator, "tokenizer", None)
    return tokenizer if hasattr(tokenizer, "pad_token_id") else None


def _rows_of(dataset: Any) -> Iterator[tuple[int, Any]]:
    if not _is_table(dataset):
        return ((place, dataset[place]) for place in _spread(len(dataset), MOST_OTHER_ROWS))
    places = _spread(len(dataset), MOST_TABLE_ROWS)
    plain = [name for name, kind in dataset.features.items() if not any(word in repr(kind) for word in MEDIA)]
    table = dataset.with_format("numpy", columns=plain)
    parts = (table[places[start : start + 1000]] for start in range(0, len(places), 1000))
    return zip(places, (dict(zip(part, values)) for part in parts for values in zip(*part.values())))


def _integers(value: Any) -> Any:
    array = value.cpu().numpy() if torch.is_tensor(value) and not value.is_floating_point() else value
    if isinstance(array, list) and all(isinstance(each, int) for each in array):
        array = np.array(array, dtype=np.int64)
    return array.astype(np.int64) if isinstance(array, np.ndarray) and array.dtype.kind in "iub" else None


def _as_bytes(value: Any) -> bytes:
    if (numbers := _integers(value)) is not None:
        return bytes(numbers.tobytes())
    if isinstance(value, Mapping):
        return b"|".join(_as_bytes(value[name]) for name in sorted(value, key=str))
    if isinstance(value, (list, tuple)) or (isinstance(value, np.ndarray) and value.dtype.kind in "OU"):
        return b",".join(map(_as_bytes, value))
    if torch.is_tensor(value) or isinstance(value, np.ndarray):
        return bytes(torch.as_tensor(value).detach().float().cpu().numpy().tobytes())
    # Any other object's text may hold its address.
    return str(value if isinstance(value, (str, int, float, np.generic)) else type(value)).encode(errors="replace")


def _has_empty_answer(columns: dict[str, Any], ids: Any, tokenizer: Any) -> bool:
    """Whether the row teaches nothing but to end. One that has no label at all is merely passed over."""
    labels = _integers(columns.get("labels"))
    mask = _integers(columns.get("completion_mask"))
    if labels is not None and labels.shape == ids.shape:
        answer = labels[labels != IGNORED_LABEL]
    elif mask is not None and mask.shape == ids.shape:
        answer = ids[mask != 0]
    else:
        return False
    is_short = 0 < len(answer) <= SHORT_ANSWER and len(answer) < len(ids) and answer[-1] == tokenizer.eos_token_id
    return bool(is_short and not tokenizer.decode(answer[:-1].tolist()).strip())
