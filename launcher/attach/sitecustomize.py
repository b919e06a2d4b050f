"""Waits for the script to import a trainer that ftlaunch knows, and then attaches to it."""

from __future__ import annotations

import atexit
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

ATTACHMENTS = {
    "transformers.trainer": "ftlaunch_attach.transformers_trainer",
    "lightning.pytorch.loops.fit_loop": "ftlaunch_attach.lightning_trainer",
    "pytorch_lightning.loops.fit_loop": "ftlaunch_attach.lightning_trainer",
}
"""For each library's module, the one whose `attach` wraps it."""


class _TrainerFinder:
    def find_spec(self, name: str, path: Any, _target: Any = None) -> Any:
        spec: Any = name in ATTACHMENTS and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_attach(module: Any) -> None:
            load(module)
            importlib.import_module(ATTACHMENTS[name]).attach(module)

        spec.loader.exec_module = load_and_attach
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("FTLAUNCH_ATTACH") and sys.version_info >= (3, 9):
    sys.meta_path.insert(0, _TrainerFinder())
    atexit.register(importlib.import_module("ftlaunch_attach.leaving").report_exit)
_run_the_one_that_this_hides()
