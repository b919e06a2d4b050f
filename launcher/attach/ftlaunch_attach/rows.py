"""Reads the script's data without changing what it will draw later."""

from __future__ import annotations

import copy
import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

IGNORED_LABEL = -100
MOST_TABLE_ROWS, MOST_OTHER_ROWS = 200_000, 2000
"""Of larger data, an evenly spaced sample is read."""
BATCHES, SHORT_ANSWER = 8, 3
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState)
MEDIA = ("Image", "Audio", "Video")


@dataclass
class Rows:
    """What a pass over a data set found. Rows are counted from 1."""

    count: int | None = None
    """None for a stream, which cannot be read ahead."""
    digests: list[bytes] = field(default_factory=list)
    highest_id: int = -1
    row_of_highest: int = 0
    empty_answers: list[int] = field(default_factory=list)


@contextmanager
def undisturbed(thing: Any) -> Iterator[Any]:
    """Gives a copy of a data set or a collator whose random draws, own or global, leave no trace."""
    twin, python, numpy = copy.copy(thing), random.getstate(), np.random.get_state()
    for name, value in list(getattr(twin, "__dict__", {}).items()) if twin is not thing else []:
        if isinstance(value, GENERATORS):
            setattr(twin, name, copy.deepcopy(value))
        elif isinstance(value, torch.Generator):
            setattr(twin, name, torch.Generator(value.device).set_state(value.get_state()))
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield twin
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def has_length(dataset: Any) -> bool:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    return hasattr(dataset, "__len__") and not is_stream and not isinstance(dataset, (dict, str))


def _spread(count: int, most: int) -> range:
    return range(0, count, max(1, -(-count // most)))


def scan(dataset: Any, trainer: Any) -> Rows:
    if not has_length(dataset):
        return Rows()
    rows, tokenizer = Rows(len(dataset)), tokenizer_of(trainer)
    with undisturbed(dataset) as twin:
        for place, row in _rows_of(twin):
            columns = dict(row) if isinstance(row, Mapping) else {"": row}
            rows.digests.append(hashlib.blake2b(_as_bytes(columns), digest_size=8).digest())
            if (ids := _integers(columns.get("input_ids"))) is None:
                continue
            if ids.max(initial=-1) > rows.highest_id:
                rows.highest_id, rows.row_of_highest = int(ids.max()), place + 1
            if tokenizer and _has_empty_answer(columns, ids, tokenizer):
                rows.empty_answers.append(place + 1)
    return rows


def batches(trainer: Any) -> Iterator[Mapping[str, Any]]:
    """A few batches from all over the training data, as the script's collator makes them."""
    with undisturbed(trainer.train_dataset) as dataset, undisturbed(trainer.data_collator) as collator:
        collate, size = trainer._get_collator_with_removed_columns(collator), trainer.args.per_device_train_batch_size
        places = _spread(len(dataset), BATCHES * size)
        for start in range(0, len(places), size):
            if isinstance(batch := collate([dataset[place] for place in places[start : start + size]]), Mapping):
                yield batch


def tokenizer_of(trainer: Any) -> Any:
    tokenizer = getattr(trainer.processing_class, "tokenizer", trainer.processing_class)
    tokenizer = tokenizer or getattr(trainer.data_collator, "tokenizer", None)
    return tokenizer if hasattr(tokenizer, "pad_token_id") else None


def _rows_of(dataset: Any) -> Iterator[tuple[int, Any]]:
    if not hasattr(dataset, "select_columns"):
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
    labels, mask = _integers(columns.get("labels")), _integers(columns.get("completion_mask"))
    if labels is not None and labels.shape == ids.shape:
        answer = labels[labels != IGNORED_LABEL]
    elif mask is not None and mask.shape == ids.shape:
        answer = ids[mask != 0]
    else:
        return False
    is_short = 0 < len(answer) <= SHORT_ANSWER and len(answer) < len(ids) and answer[-1] == tokenizer.eos_token_id
    return bool(is_short and not tokenizer.decode(answer[:-1].tolist()).strip())
