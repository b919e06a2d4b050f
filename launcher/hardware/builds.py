"""Which GPUs a build of torch has code for, and which published build to install."""

import importlib.metadata
import re
from collections.abc import Sequence

from ftlaunch.findings import refuse
from ftlaunch.hardware.machine import Machine

# torch 2.13's wheels, by CUDA version and processor; a test compares them with torch's own table.
PUBLISHED = {
    "12.6": {"x86_64": (50, 60, 70, 75, 80, 86, 90), "aarch64": (80, 90)},
    "12.9": {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 120)},
    "13.0": {"x86_64": (75, 80, 86, 90, 100, 120), "aarch64": (80, 90, 100, 110, 120)},
}
OLDEST_TORCH = "2.11"
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}
JETSONS = {53, 62, 72, 87, 101}
"""Integrated GPUs, which share no machine code with the discrete ones of their generation."""


def version_of(text: str) -> tuple[int, int]:
    major, minor, *_ = [*map(int, re.findall(r"\d+", text)), 0, 0]
    return major, minor


def require_recent_torch() -> None:
    """Refuses an old torch. The package itself accepts any, so that installing it never replaces one."""
    if version_of(installed := importlib.metadata.version("torch")) < version_of(OLDEST_TORCH):
        fix = f'pip install "torch>={OLDEST_TORCH}", in a new environment if other work needs this one'
        raise refuse("torch", f"torch {installed} is installed, and ftlaunch needs {OLDEST_TORCH} or newer", fix)


def _targets(arch_list: Sequence[str], kind: str) -> list[tuple[int, str]]:
    matches = (re.fullmatch(rf"{kind}_(\d+)([af]?)", arch) for arch in arch_list)
    return [(int(match[1]), match[2]) for match in matches if match]


def _number(capability: str) -> int:
    major, minor = version_of(capability)
    return major * 10 + minor


def has_cubin(arch_list: Sequence[str], capability: str) -> bool:
    """Machine code runs on the same major version with the same or a higher minor one; `sm_90a` only on 9.0."""
    device = _number(capability)
    return any(
        code == device
        or (suffix != "a" and code // 10 == device // 10 and code < device and not JETSONS & {code, device})
        for code, suffix in _targets(arch_list, "sm")
    )


def has_ptx(arch_list: Sequence[str], capability: str) -> bool:
    """The driver can compile PTX for any later GPU, unless it is tied to one GPU (`a`) or one family (`f`)."""
    device = _number(capability)
    return any(
        code <= device and {"": True, "f": code // 10 == device // 10, "a": code == device}[suffix]
        for code, suffix in _targets(arch_list, "compute")
    )


def driver_for(cuda: str) -> str:
    major = version_of(cuda)[0]
    return f"{OLDEST_DRIVER[major]} or newer" if major in OLDEST_DRIVER else f"one for CUDA {major}"


def _install(cuda: str) -> str:
    index = f"https://download.pytorch.org/whl/cu{cuda.replace('.', '')}"
    return f"install torch's CUDA {cuda} build: pip install --force-reinstall torch --index-url {index}"


def which_build(machine: Machine) -> str:
    """The fix for a torch that does not suit this machine's NVIDIA GPUs or driver."""
    suited = [
        cuda
        for cuda, codes in PUBLISHED.items()
        if all(has_cubin([f"sm_{code}" for code in codes[machine.processor]], gpu.capability) for gpu in machine.gpus)
    ]
    if not suited:
        capabilities = ";".join(sorted({gpu.capability for gpu in machine.gpus}))
        return (
            "no published build of torch has code for all of these GPUs: choose some with CUDA_VISIBLE_DEVICES, "
            f'build torch with TORCH_CUDA_ARCH_LIST="{capabilities}", or train with hardware.device=cpu'
        )
    driver = version_of(machine.driver_cuda or "")
    known = [cuda for cuda in suited if version_of(cuda) <= driver]
    tolerated = [cuda for cuda in suited if version_of(cuda)[0] == driver[0]]
    if known or tolerated:
        return _install(known[-1] if known else tolerated[0])
    if machine.torch.cuda in suited:
        return f"install NVIDIA driver {driver_for(machine.torch.cuda)}, and reboot"
    return f"install NVIDIA driver {driver_for(suited[0])}, then {_install(suited[0])}"
