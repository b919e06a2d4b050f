"""Waits for the script to import transformers' `Trainer`, and then attaches to it. Until then it imports nothing."""

from __future__ import annotations

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any


class _TrainerFinder:
    def find_spec(self, name: str, path: Any, _target: Any = None) -> Any:
        spec: Any = name == "transformers.trainer" and importlib.machinery.PathFinder.find_spec(name, path)
        if not spec:
            return None
        load = spec.loader.exec_module

        def load_and_attach(module: Any) -> None:
            load(module)
            importlib.import_module("ftlaunch_attach.attaching").attach(module.Trainer)

        spec.loader.exec_module = load_and_attach
        return spec


def _run_the_one_that_this_hides() -> None:
    here = os.path.dirname(__file__)  # noqa: PTH120
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", [each for each in sys.path if each != here])
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


if os.environ.get("FTLAUNCH_ATTACH"):
    sys.meta_path.insert(0, _TrainerFinder())
_run_the_one_that_this_hides()
