"""Captures and restores random state: the global generators, and those of a script's own objects.

The counters and settings of a script's own data set or collator decide a batch as a generator does, and are kept too.
"""

from __future__ import annotations

import random
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .attributes import is_the_scripts_own, public_numbers

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
PARTS = ("dataset", "datasets", "sampler", "batch_sampler", "collate_fn", "base_dataloader")
"""The attributes through which a data loader leads to objects that may have generators."""
DEEPEST = 6
State = dict[str, Any]
"""By each generator's path. It holds only what `torch.load` takes as weights."""
NUMBERS = "#numbers"
"""Ends the path of an object's numbers that have changed."""
_first_numbers: dict[int, dict[str, int | float]] = {}
"""By an object's id: its numbers when it was first seen."""


class Randomness:
    """All that may decide a batch. The generators of GPUs decide none, and are left out."""

    def __init__(self, **owners: Any) -> None:
        self._owners = {"script": sys.modules["__main__"], **owners}
        for _, owner in self._walk():
            if is_the_scripts_own(owner) and id(owner) not in _first_numbers:
                _first_numbers[id(owner)] = public_numbers(owner)
                weakref.finalize(owner, _first_numbers.pop, id(owner))

    def capture(self) -> State:
        state = {"python": random.getstate(), "numpy": _state_of(np.random), "torch": torch.get_rng_state()}
        for path, owner in self._walk():
            for name, value in list(vars(owner).items()):
                if type(value) in GENERATORS:
                    state[f"{path}.{name}"] = _state_of(value)
            first = _first_numbers.get(id(owner))
            if first is not None and (changed := public_numbers(owner).items() - first.items()):
                state[path + NUMBERS] = dict(changed)
        return state

    def restore(self, state: State) -> None:
        random.setstate(state["python"])
        _set_state(np.random, state["numpy"])
        torch.set_rng_state(state["torch"])
        for path, owner in self._walk():
            if id(owner) in _first_numbers:
                vars(owner).update(_first_numbers[id(owner)] | state.get(path + NUMBERS, {}))
            for name, value in list(vars(owner).items()):
                saved = state.get(f"{path}.{name}")
                if value is None and torch.is_tensor(saved):  # Samplers and collators make theirs on first use.
                    setattr(owner, name, torch.Generator().set_state(saved))
                elif saved is not None and type(value) in GENERATORS:
                    _set_state(value, saved)

    def _walk(self) -> Iterator[tuple[str, Any]]:
        pending = list(self._owners.items())
        while pending:
            path, owner = pending.pop()
            if not hasattr(owner, "__dict__") or path.count(".") > DEEPEST:
                continue
            yield path, owner
            for name in PARTS if path != "script" else ():
                part = vars(owner).get(name)
                parts = part if name == "datasets" and isinstance(part, list) else [part]
                pending += [(f"{path}.{name}{index}", each) for index, each in enumerate(parts)]


def has_changed_numbers(state: State) -> bool:
    return any(path.endswith(NUMBERS) for path in state)


def is_same(state: State, other: State) -> bool:
    return state.keys() == other.keys() and all(
        torch.equal(value, other[path]) if torch.is_tensor(value) else value == other[path]
        for path, value in state.items()
    )


def _state_of(generator: Any) -> Any:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, np.random.Generator):
        return _without_arrays(generator.bit_generator.state)
    return _without_arrays(generator.get_state(legacy=False))


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_arrays(each) for name, each in value.items()}
    return value.tolist() if isinstance(value, (np.ndarray, np.generic)) else value
