"""Turns the keywords of `train` into settings, and its tables and code into files."""

import os
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

from ftlaunch.common.files import digest_of
from ftlaunch.config.overrides import Setting
from ftlaunch.findings import refuse
from ftlaunch.python_objects import is_table, name_of, source_of, write_code, write_table
from ftlaunch.run.folder import RUNS, RunFolder

OBJECTS = ".objects"
"""The folder beside the runs that holds the tables and the code of Python sessions."""


def flat_settings(tree: Mapping[str, Any], prefix: str = "") -> list[Setting]:
    """Returns a setting for each leaf. A dictionary of environments is one."""
    settings: list[Setting] = []
    for name, value in tree.items():
        key = prefix + name
        is_group = isinstance(value, Mapping) and value and key != "grpo.environment"
        if is_group:
            settings += flat_settings(value, f"{key}.")
        else:
            settings.append((key, str(value) if isinstance(value, Path) else value))
    return settings


def as_setting(key: str, value: Any, run_folder: str | None) -> Any:
    """Returns a value as JSON has it. Tables and code are written as files beside the run, and named."""
    objects = (Path(run_folder).expanduser().parent if run_folder else RUNS).absolute() / OBJECTS
    taken: set[str] = set()

    def write(code: Any) -> str:
        # With a run.dir, the file stays the same, so that code can be mended and the run continued.
        folder = Path(run_folder).name if run_folder else digest_of(source_of(code))[:12]
        name = next(
            each for number in count(1) if (each := f"{name_of(code)}{number if number > 1 else ''}") not in taken
        )
        taken.add(name)
        if run_folder and RunFolder(Path(run_folder)).exists() and RunFolder(Path(run_folder)).is_in_use():
            raise refuse(
                "run_in_use", f"{run_folder} is in use by another run", "wait for it, or choose another run.dir"
            )
        return write_code(code, objects / folder / key / f"{name}.py")

    def visit(name: str, each: Any) -> Any:
        if name.endswith("path") and is_table(each):
            return str(write_table(each, objects))
        if callable(each) or (name == "grpo.environment" and isinstance(each, dict)):
            return write(each)
        if isinstance(each, Mapping):
            return {inner: visit(inner, part) for inner, part in each.items()}
        if isinstance(each, list | tuple):
            return [visit("", part) for part in each]
        if isinstance(each, os.PathLike):  # A `Run` is one too.
            return os.fspath(each)
        if isinstance(each, str | int | float | None):
            return each
        if hasattr(each, "item") and not hasattr(each, "__len__"):  # One of numpy's numbers
            return each.item()
        raise refuse("config", f"{key} cannot be a {type(each).__name__}", "give text, a number, or a table as a path")

    return visit(key, value)
