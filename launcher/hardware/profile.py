"""Reads `hardware.profile`: a built-in name, or the file that `ftlaunch doctor --json` wrote on another machine."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from pydantic import ValidationError

from ftlaunch.common.serialization import read_json, type_adapter
from ftlaunch.findings import Refusal, did_you_mean, error, refuse
from ftlaunch.hardware.catalog import CARDS, MOST_GPUS_IN_NODE, machine_named
from ftlaunch.hardware.machine import FORMAT, Machine

FIX = "write one on that machine with `ftlaunch doctor --json > machine.json`"


def read_profile(path: str) -> Machine:
    file = Path(path).expanduser()
    if not file.is_file() and (named := machine_named(path)):
        return named
    if not file.exists() and (name := re.fullmatch(r"((?:\d+x){1,2})?([\w -]+)", path)):
        known = f"name one of {', '.join(CARDS)}, with a count as in 8xh100 or 4x8xh100; or {FIX}"
        count = name[1] or ""
        if name[2].lower() in CARDS:
            fix = f"name nodes of 1 to {MOST_GPUS_IN_NODE} GPUs, as in 4x8x{name[2]}"
            raise refuse("profile", f"hardware.profile: no machine has the counts of {path}", fix)
        sizes = [count + card for card in CARDS if card.startswith(f"{name[2].lower()}-")]
        fix = f"name {' or '.join(sizes)}" if sizes else did_you_mean(name[2], CARDS, known, form=count + "{}")
        raise refuse("profile", f"hardware.profile: {path} is neither a built-in machine nor a file", fix)
    try:
        stored = read_json(file)
    except OSError as problem:
        raise refuse("profile", f"hardware.profile: cannot read {path}: {problem.strerror}", FIX) from None
    except (ValueError, RecursionError) as problem:
        raise refuse("profile", f"hardware.profile: {path} is not JSON: {problem}", FIX) from None
    version = stored.get("format") if isinstance(stored, dict) else None
    if type(version) is not int or version < 1:
        raise refuse("profile", f'{path} is not a hardware profile: it has no "format" number', FIX)
    if version > FORMAT:
        raise refuse("profile", f"{path} has format {version}, and this ftlaunch reads {FORMAT}", "upgrade ftlaunch")
    try:
        machine: Machine = type_adapter(Machine).validate_json(json.dumps(stored), strict=True)
        problems = list(_wrong_values(machine))
    except ValidationError as invalid:
        problems = [f"{_key_of(each['loc'])}: {each['msg'].lower()}" for each in invalid.errors()]
    if problems:
        raise Refusal(*(error("profile", f"{path}: {problem}", f"correct it, or {FIX}") for problem in problems))
    return machine


def on_nodes(machine: Machine, nodes: int) -> Machine:
    """Returns a profile's machine as the job's nodes, if the job asks for several."""
    if nodes > 1 and machine.nodes not in (1, nodes):
        message = f"hardware.profile has {machine.nodes} nodes, and the job asks for {nodes}"
        raise refuse("profile", message, "name one node in hardware.profile, as in 8xh100")
    return replace(machine, nodes=max(machine.nodes, nodes))


def _key_of(location: Sequence[str | int]) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")


def _wrong_values(machine: Machine) -> Iterator[str]:
    for name, value in vars(machine).items():
        must_be_positive = name in ("nodes", "network_gb_per_second", "cores", "host_memory_gib")
        if type(value) in (int, float) and (not 0 <= value < math.inf or (must_be_positive and not value)):
            yield f"{name} cannot be {value}"
    for name, version in (("driver_cuda", machine.driver_cuda), ("torch.cuda", machine.torch.cuda)):
        if version is not None and not re.fullmatch(r"\d+(\.\d+)+", version):
            yield f'{name} must be a version such as "12.6", not {version!r}'
    for number, gpu in enumerate(machine.gpus):
        if machine.device == "cuda" and not re.fullmatch(r"\d+\.\d|gfx\w+", gpu.capability):
            yield f'gpus[{number}].capability must be like "8.9" or "gfx90a", not {gpu.capability!r}'
        if not (gpu.memory_gib and 0 <= gpu.free_gib <= gpu.memory_gib < math.inf):
            yield f"gpus[{number}].memory_gib must be above 0, and free_gib between 0 and that"
