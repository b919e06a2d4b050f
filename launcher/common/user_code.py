"""Loads what users name as `file.py:name` or `package.module:name`: rewards, metrics and recipes."""

import importlib
import importlib.util
import random
import site
import sys
import sysconfig
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from ftlaunch.common.files import checksum
from ftlaunch.findings import did_you_mean, refuse


def load_object(reference: str, what: str) -> Any:
    location, _, name = reference.rpartition(":")
    if not location or not name.isidentifier():
        raise refuse("config", f"the {what} {reference!r} names no function", "write file.py:name or module:name")
    if location.endswith(".py") and not Path(location).is_file():
        raise refuse("config", f"the {what} {reference}: there is no file {location}", "correct the path")
    try:
        module, _ = _import(location)
    except (Exception, SystemExit) as problem:
        message = f"the {what} {reference} cannot be imported: {type(problem).__name__}: {problem}"
        raise refuse("config", message, f"make `{location}` import without an error") from problem
    found = getattr(module, name, None)
    is_choice = what == "environment" and isinstance(found, dict)  # trl takes several, by name.
    if not (callable(found) or is_choice):
        fix = did_you_mean(
            name,
            [each for each, value in vars(module).items() if callable(value)],
            "correct the name",
            f"{location}:{{}}",
        )
        raise refuse("config", f"the {what} {reference}: {location} defines no {name}", fix)
    return found


def seed_generators(seed: int) -> None:
    """Seeds the random generators that users' code draws from: Python's, and numpy's and torch's once imported."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def load_seeded(reference: str, what: str) -> Any:
    """Like `load_object`, in a process of its own. What the code draws as it is imported is the same each time."""
    importlib.import_module("numpy")
    seed_generators(0)
    return load_object(reference, what)


def code_checksums(references: Iterable[str]) -> dict[str, str]:
    """Of the user's files behind these references, as they were imported. What is built in has none."""
    locations = (each.rpartition(":")[0] for each in references if ":" in each)
    own = (each for each in locations if each.endswith(".py") or not each.startswith("ftlaunch."))
    return {name: known for location in own for name, known in _import(location)[1].items()}


def changed_files(before: dict[str, str], now: dict[str, str]) -> str:
    return ", ".join(name for name in now if before.get(name, now[name]) != now[name])


@cache
def _import(location: str) -> tuple[ModuleType, dict[str, str]]:
    """Also returns checksums of the module's file, and of the files that it imported and that are no library's."""
    known = set(sys.modules)
    module = _execute(location)
    libraries = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    files = {}
    for name in sorted({module.__name__, *sys.modules.keys() - known}):
        file = str(getattr(sys.modules[name], "__dict__", {}).get("__file__"))
        is_own = name == module.__name__ or not (file.startswith(libraries) or name.startswith("ftlaunch."))
        if is_own and Path(file).is_file():
            files[name.removeprefix("_user_").replace(".", "/") + ".py"] = checksum(Path(file))
    return module, files


def _execute(location: str) -> ModuleType:
    is_file = location.endswith(".py")
    # Last on the path, so that the user's files never shadow a library.
    sys.path.append(str(Path(location).resolve().parent if is_file else Path.cwd()))
    if not is_file:
        return importlib.import_module(location)
    spec = importlib.util.spec_from_file_location(f"_user_{Path(location).stem}", location)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
