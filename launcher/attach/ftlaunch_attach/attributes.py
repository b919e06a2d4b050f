"""Carries over what a training has changed in a script's own objects, such as a callback's counter of bad epochs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

SCALARS = (type(None), bool, int, float, str)


class Attributes:
    """Follows attributes that hold numbers, text, tensors, or lists and dictionaries of those."""

    def __init__(self, owners: Iterable[Any], *, only_public_numbers_of: Any = None) -> None:
        """Takes their present values as the ones that need no saving. `only_public_numbers_of` is one more owner."""
        self._limited = only_public_numbers_of
        self._owners = {}
        seen: Counter[str] = Counter()
        for owner in (*owners, only_public_numbers_of):
            kind = type(owner).__name__
            seen[kind] += 1
            self._owners[f"{kind}-{seen[kind]}"] = owner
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
                present = vars(owner).get(name)
                if type(present) is type(value) is list:  # In place, since the script may hold it too.
                    present[:] = value
                elif type(present) is type(value) is dict:
                    present.clear()
                    present.update(value)
                else:
                    vars(owner)[name] = value

    def _values(self, owner: Any) -> dict[str, Any]:
        values = {}
        for name, value in getattr(owner, "__dict__", {}).items():
            if owner is self._limited and (name.startswith("_") or not isinstance(value, (int, float))):
                continue
            with suppress(TypeError, RecursionError):
                values[name] = _plain(value)
        return values


def _plain(value: Any) -> Any:
    """Returns the value in a form that `torch.load` takes as weights, or raises `TypeError`."""
    if isinstance(value, np.number):
        return value.item()
    if type(value) in SCALARS or type(value) is torch.Tensor:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is dict:
        return {_plain(name): _plain(each) for name, each in value.items()}
    raise TypeError(type(value))


def _stamp(value: Any) -> Any:
    """Returns something that compares equal only while the value is unchanged. A tensor always counts as changed."""
    if isinstance(value, dict):
        return {name: _stamp(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_stamp(each) for each in value]
    return object() if torch.is_tensor(value) else value
