"""Carries over what a training has changed in a script's own objects, such as a callback's counter of bad epochs."""

from __future__ import annotations

import sys
import sysconfig
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch

SCALARS = (type(None), bool, int, float, str)
LIBRARIES = {"torch", "transformers", "accelerate", "datasets", "peft", "trl", "lightning", "pytorch_lightning"}
PYTHONS_FOLDER = sysconfig.get_path("stdlib")
DEEPEST = 3
"""How many objects deep the helpers of a callback are followed."""
KIND = "ftlaunch:kind"
"""Marks a dictionary that stands for a value of another type."""


class Attributes:
    """Follows the state of callbacks and their helpers, and the public numbers of the trainer and the model.

    State is numbers, text, tensors and arrays, collections of those, and whatever has a `state_dict`.
    """

    def __init__(self, callbacks: Iterable[Any], *, trainer: Any, model: Any) -> None:
        """Takes their present values as the ones that need no saving."""
        self._trained = {id(weight) for weight in model.parameters()}
        self._owners: dict[str, Any] = {}
        self._only_numbers = {id(each) for each in (trainer, *model.modules())}
        seen: Counter[str] = Counter()
        for owner in (*callbacks, trainer):
            kind = type(owner).__name__
            seen[kind] += 1
            self._owners |= self._with_helpers(f"{kind}-{seen[kind]}", owner)
        self._owners |= {f"model.{name}": module for name, module in model.named_modules() if module is not trainer}
        self._first = {key: _stamp(self._values(owner)) for key, owner in self._owners.items()}

    def changed(self) -> dict[str, dict[str, Any]]:
        return {
            key: {
                name: value
                for name, value in self._values(owner).items()
                if name not in self._first[key] or _stamp(value) != self._first[key][name]
            }
            for key, owner in self._owners.items()
        }

    def restore(self, changed: dict[str, dict[str, Any]]) -> None:
        for key, owner in self._owners.items():
            for name, value in changed.get(key, {}).items():
                _put(owner, name, value)

    def _with_helpers(self, key: str, owner: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
        """Yields an object, and the objects of the script's own classes that it holds."""
        yield key, owner
        if depth == DEEPEST or id(owner) in self._only_numbers:
            return
        for name, value in getattr(owner, "__dict__", {}).items():
            if is_the_scripts_own(value) and not _has_state_dict(value) and not _makes_batches(value):
                yield from self._with_helpers(f"{key}.{name}", value, depth + 1)

    def _values(self, owner: Any) -> dict[str, Any]:
        if id(owner) in self._only_numbers:
            return public_numbers(owner)
        values = {}
        for name, value in getattr(owner, "__dict__", {}).items():
            with suppress(TypeError, RecursionError):
                values[name] = self._own_state(value) if _has_state_dict(value) else _plain(value)
        return values

    def _own_state(self, thing: Any) -> dict[str, Any]:
        """Returns the state of, say, an averaged copy of the model. What the trainer saves raises `TypeError`."""
        if isinstance(thing, torch.nn.Module):
            is_saved = any(id(weight) in self._trained for weight in thing.parameters())
        else:
            is_saved = not is_the_scripts_own(thing) and _package_of(thing) in LIBRARIES
        if is_saved:
            raise TypeError(type(thing))
        return {KIND: "state_dict", "value": _plain(dict(thing.state_dict()))}


def public_numbers(owner: Any) -> dict[str, int | float]:
    """Returns an object's counters and settings. A module's mode and its caches' sizes are left out."""
    return {
        name: value
        for name, value in getattr(owner, "__dict__", {}).items()
        if type(value) in (bool, int, float) and not (name.startswith("_") or name == "training" or "cache" in name)
    }


def is_the_scripts_own(thing: Any) -> bool:
    """Whether an object's class is neither Python's nor that of an installed package."""
    module = type(thing).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or PYTHONS_FOLDER
    is_installed = file.startswith(PYTHONS_FOLDER) or "-packages" in file or _package_of(thing) in LIBRARIES
    return hasattr(thing, "__dict__") and (module == "__main__" or not is_installed)


def _package_of(thing: Any) -> str:
    return type(thing).__module__.partition(".")[0]


def _has_state_dict(thing: Any) -> bool:
    return hasattr(type(thing), "state_dict") and hasattr(type(thing), "load_state_dict")


def _makes_batches(thing: Any) -> bool:
    """A data set's rows are no state. Its numbers are restored with its random state."""
    return hasattr(type(thing), "__getitem__") or hasattr(type(thing), "__iter__")


def _plain(value: Any) -> Any:
    """Returns the value in a form that `torch.load` takes as weights, or raises `TypeError`."""
    if isinstance(value, np.number):
        return value.item()
    if type(value) in SCALARS or type(value) is torch.Tensor:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if isinstance(value, dict):
        return {_plain(name): _plain(each) for name, each in value.items()}
    if type(value) in (set, deque):
        return {KIND: type(value).__name__, "value": _plain(list(value)), "most": getattr(value, "maxlen", None)}
    if type(value) is np.ndarray:
        return {KIND: "array", "value": torch.from_numpy(value.copy())}
    raise TypeError(type(value))


def _as_it_was(value: Any) -> Any:
    """Undoes `_plain`."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_it_was, value))
    if type(value) is not dict:
        return value
    kind = value.get(KIND)
    if kind == "set":
        return set(value["value"])
    if kind == "deque":
        return deque(_as_it_was(value["value"]), value["most"])
    if kind == "array":
        return value["value"].numpy()
    return {name: _as_it_was(each) for name, each in value.items()}


def _put(owner: Any, name: str, saved: Any) -> None:
    """Sets an attribute. A collection is filled in place, since the script may hold it too."""
    present = vars(owner).get(name)
    value = _as_it_was(saved)
    if type(value) is dict and value.get(KIND) == "state_dict":
        if present is not None:
            present.load_state_dict(value["value"])
    elif isinstance(present, dict) and type(value) is dict:
        present.clear()
        dict.update(present, value)
    elif type(present) is type(value) and isinstance(present, (list, deque)):
        present.clear()
        present.extend(value)
    else:
        vars(owner)[name] = value


def _stamp(value: Any) -> Any:
    """Returns something that compares equal only while the value is unchanged. A tensor always counts as changed."""
    if isinstance(value, dict):
        return {name: _stamp(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_stamp(each) for each in value]
    return object() if torch.is_tensor(value) else value
