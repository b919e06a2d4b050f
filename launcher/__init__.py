"""A fine-tuning launcher whose runs finish, or say why not."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ftlaunch.api.runs import Run
    from ftlaunch.api.training import TrainingFailed, train
    from ftlaunch.findings import Refusal

__all__ = ["Refusal", "Run", "TrainingFailed", "train"]


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line starts without it.
    if name in __all__:
        return getattr(importlib.import_module("ftlaunch.api.training"), name)
    raise AttributeError(f"module 'ftlaunch' has no attribute {name!r}")
