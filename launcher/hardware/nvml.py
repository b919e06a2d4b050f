"""What NVIDIA's management library says. It needs no CUDA, so it also sees the GPUs that torch cannot use."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pynvml

from ftlaunch.failures.causes import CAUSES
from ftlaunch.findings import Finding, error, warning
from ftlaunch.hardware.host import gib
from ftlaunch.hardware.machine import Gpu

PCI_DEVICES = Path("/sys/bus/pci/devices")
THROTTLE_REASONS = {
    pynvml.nvmlClocksThrottleReasonApplicationsClocksSetting: "a clock setting",
    pynvml.nvmlClocksThrottleReasonSwPowerCap: "its power cap",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "the power supply's brake",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
}


@dataclass(frozen=True, kw_only=True)
class Card:
    """A GPU, or one MIG instance of it."""

    index: int
    gpu: Gpu
    is_lost: bool = False
    is_exclusive: bool = False
    """Only one process at a time may use it."""
    ecc_errors: int = 0
    other_pids: list[int] = field(default_factory=list)

    @property
    def is_mig(self) -> bool:
        return self.gpu.id.startswith("MIG-")


@dataclass(frozen=True, kw_only=True)
class Driver:
    version: str | None = None
    cuda: str | None = None
    cards: list[Card] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """None for what this GPU, this driver or these permissions do not offer."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def read_driver() -> Driver:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as problem:
        return Driver(findings=list(_why_no_driver(problem)))
    try:
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion_v2) or _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        return Driver(
            version=_ask(pynvml.nvmlSystemGetDriverVersion),
            cuda=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
            cards=[card for index in range(_ask(pynvml.nvmlDeviceGetCount) or 0) for card in _read_cards(index)],
        )
    finally:
        _ask(pynvml.nvmlShutdown)


def vanished(ids: list[str]) -> list[str]:
    """Those of these GPUs that no longer answer. None where NVML itself does not, or never named them."""
    driver = read_driver()
    answering = {card.gpu.id for card in driver.cards}
    return [each for each in ids if driver.version and each.startswith("GPU-") and each not in answering]


def throttle_reasons(uuid: str) -> list[str]:
    """Why this GPU's clocks are held down at the moment."""
    try:
        pynvml.nvmlInit()
        active = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(pynvml.nvmlDeviceGetHandleByUUID(uuid))
    except pynvml.NVMLError:
        return []
    finally:
        _ask(pynvml.nvmlShutdown)
    return [reason for bits, reason in THROTTLE_REASONS.items() if active & bits]


def _has_nvidia_card() -> bool:
    try:
        kinds = [(each / "vendor").read_text().strip() + (each / "class").read_text() for each in PCI_DEVICES.iterdir()]
    except OSError:
        return False
    return any(kind.startswith("0x10de0x03") for kind in kinds)  # NVIDIA's, and a display controller.


def _why_no_driver(problem: Any) -> Iterator[Finding]:
    or_cpu = "; to train on the CPU, set hardware.device=cpu"
    if problem.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH:
        message = "the loaded NVIDIA driver does not match its libraries, as happens after an update"
        yield error("driver_mismatch", message, "reboot" + or_cpu)
    elif _has_nvidia_card():
        # Without the library this may well be a container that was meant to have no GPU.
        level = warning if problem.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND else error
        fix = "install the NVIDIA driver and reboot, or start the container with --gpus all" + or_cpu
        yield level(
            "driver_mismatch", f"this machine has an NVIDIA GPU, but its driver does not answer: {problem}", fix
        )


def _read_cards(index: int) -> list[Card]:
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
        whole = _read_card(index, handle, f"{major}.{minor}")
        if not (_ask(pynvml.nvmlDeviceGetMigMode, handle) or [0])[0]:
            return [whole]
        slots = range(_ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, handle) or 0)
        parts = (_ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, slot) for slot in slots)
        instances = [_read_card(index, part, whole.gpu.capability) for part in parts if part is not None]
        return [replace(each, ecc_errors=whole.ecc_errors) for each in instances] or [whole]
    except pynvml.NVMLError as problem:
        if problem.value == pynvml.NVML_ERROR_NO_PERMISSION:  # It belongs to another job.
            return []
        return [Card(index=index, gpu=Gpu(name=str(problem), capability="", memory_gib=0, free_gib=0), is_lost=True)]


def _read_card(index: int, handle: Any, capability: str) -> Card:
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)  # A GPU that shares the host's memory reports none.
    uncorrected = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    users = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return Card(
        index=index,
        gpu=Gpu(
            name=pynvml.nvmlDeviceGetName(handle),
            capability=capability,
            memory_gib=gib(memory.total) if memory else 0,
            free_gib=gib(memory.free) if memory else 0,
            id=pynvml.nvmlDeviceGetUUID(handle),
        ),
        is_exclusive=_ask(pynvml.nvmlDeviceGetComputeMode, handle) == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
        ecc_errors=_ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected) or 0,
        other_pids=[user.pid for user in users if user.pid != os.getpid()],
    )


def hides_all(setting: str | None) -> bool:
    """Whether CUDA_VISIBLE_DEVICES asks for no GPU. `NoDevFiles` is SLURM's way to say it."""
    return setting is not None and bool(re.fullmatch(r"(-\d.*|none|void|nodevfiles)?", setting.strip().lower()))


def visible_cards(cards: list[Card], setting: str | None) -> tuple[list[Card], str | None]:
    """Applies CUDA_VISIBLE_DEVICES as CUDA does. Also returns the entry at which CUDA gives up, if there is one."""
    if setting is None:
        return cards, None
    chosen: list[Card] = []
    for entry in (each.strip() for each in setting.split(",")):
        if hides_all(entry):
            break
        if index := re.match(r"\d+", entry):
            matches = [card for card in cards if card.index == int(index[0])][:1]
        else:
            matches = [card for card in cards if card.gpu.id.startswith(entry)]  # A UUID may be shortened.
        if len(matches) != 1:
            return chosen, entry
        if matches[0] in chosen:
            return [], entry
        chosen += matches
    return chosen, None


def health_of(card: Card) -> Iterator[Finding]:
    name = f"GPU {card.index} ({card.gpu.name})"
    gpu = card.gpu
    if card.is_lost:
        yield error("gpu_lost", f"GPU {card.index} does not answer: {gpu.name}", CAUSES["gpu_lost"].fix)
    if card.ecc_errors:  # Newer GPUs contain such an error and go on, so the probe has the last word.
        message = f"{name} has had {card.ecc_errors} uncorrectable ECC error(s) since its driver was loaded"
        yield warning("gpu_lost", message, CAUSES["gpu_lost"].fix)
    if card.other_pids:
        pids = ", ".join(map(str, card.other_pids))
        message = f"{name} is in use by pid {pids}; {gpu.free_gib:.1f} of {gpu.memory_gib:.1f} GiB are free"
        yield warning("gpu_in_use", message, "see `nvidia-smi`, and choose free GPUs with CUDA_VISIBLE_DEVICES")
