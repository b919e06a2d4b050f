"""Wraps methods of a trainer for as long as one training lasts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any


def override(stack: ExitStack, owner: Any, **values: Any) -> None:
    """Until `stack` closes, gives other values to attributes that `owner` already has."""
    for name, value in values.items():
        original = getattr(owner, name)
        is_own = name in vars(owner)
        setattr(owner, name, value)
        if is_own or name not in vars(owner):  # The second is a property, which has kept the value elsewhere.
            stack.callback(setattr, owner, name, original)
        else:
            stack.callback(delattr, owner, name)


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `stack` closes, calls `around(original, ...)` in place of the method, if this version has it."""
    if hasattr(owner, name):
        original = getattr(owner, name)
        override(stack, owner, **{name: wraps(original)(partial(around, original))})


def nothing(*_: Any, **__: Any) -> None:
    """Stands in for a method that must not run."""
