"""Wraps methods of a trainer for as long as one training lasts."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any
from unittest.mock import patch


def wrap(stack: ExitStack, owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Until `stack` closes, calls `around(original, ...)` in place of the method, if this version has it."""
    if hasattr(owner, name):
        original = getattr(owner, name)
        stack.enter_context(patch.object(owner, name, wraps(original)(partial(around, original))))


def nothing(*_: Any, **__: Any) -> None:
    """Stands in for a method that must not run."""
