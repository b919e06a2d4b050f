"""Reads the file that `ftlaunch doctor --json` wrote on another machine."""

import dataclasses
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from ftlaunch.common.serialization import from_json, read_json
from ftlaunch.config.keys import alternatives, describe_type
from ftlaunch.findings import Refusal, error, refuse
from ftlaunch.hardware.machine import FORMAT, Machine

FIX = "write one on that machine with `ftlaunch doctor --json > machine.json`"


def read_profile(path: str) -> Machine:
    try:
        stored = read_json(Path(path).expanduser())
    except OSError as problem:
        raise refuse("profile", f"hardware.profile: cannot read {path}: {problem.strerror}", FIX) from None
    except (ValueError, RecursionError) as problem:
        raise refuse("profile", f"hardware.profile: {path} is not JSON: {problem}", FIX) from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if type(version) is not int or version < 1:
        raise refuse("profile", f'{path} is not a hardware profile: it has no "format" number', FIX)
    if version > FORMAT:
        raise refuse("profile", f"{path} has format {version}, and this ftlaunch reads {FORMAT}", "upgrade ftlaunch")
    problems = list(_wrong_types(Machine, stored, "")) or list(_wrong_values(from_json(Machine, stored)))
    if problems:
        raise Refusal(*(error("profile", f"{path}: {problem}", f"correct it, or {FIX}") for problem in problems))
    return from_json(Machine, stored)


def _wrong_types(annotation: Any, value: Any, where: str) -> Iterator[str]:
    if dataclasses.is_dataclass(annotation) and isinstance(value, dict):
        for field in dataclasses.fields(annotation):
            name = f"{where}.{field.name}".lstrip(".")
            if field.name in value:
                yield from _wrong_types(field.type, value[field.name], name)
            elif field.default is field.default_factory is dataclasses.MISSING:
                yield f"{name} is missing"
    elif get_origin(annotation) is list and isinstance(value, list):
        for number, item in enumerate(value):
            yield from _wrong_types(get_args(annotation)[0], item, f"{where}[{number}]")
    elif not any(_is_a(option, value) for option in alternatives(annotation)):
        yield f"{where} must be {describe_type(annotation)}, not {value!r:.60}"
    elif type(value) in (int, float) and not 0 <= value < math.inf:
        yield f"{where} cannot be {value}"


def _is_a(option: Any, value: Any) -> bool:
    if get_origin(option) is Literal:
        return value in get_args(option)
    return type(value) is option or (option is float and type(value) is int)


def _wrong_values(machine: Machine) -> Iterator[str]:
    yield from (
        f"{name} must be above 0" for name in ("nodes", "cores", "host_memory_gib") if not getattr(machine, name)
    )
    for name, version in (("driver_cuda", machine.driver_cuda), ("torch.cuda", machine.torch.cuda)):
        if version is not None and not re.fullmatch(r"\d+(\.\d+)+", version):
            yield f'{name} must be a version such as "12.6", not {version!r}'
    for number, gpu in enumerate(machine.gpus):
        if machine.device == "cuda" and not re.fullmatch(r"\d+\.\d|gfx\w+", gpu.capability):
            yield f'gpus[{number}].capability must be like "8.9" or "gfx90a", not {gpu.capability!r}'
        if not gpu.memory_gib or gpu.free_gib > gpu.memory_gib:
            yield f"gpus[{number}].memory_gib must be above 0 and at least free_gib"
