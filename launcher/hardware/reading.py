"""Joins what torch and NVML say into a `Machine`. This starts the driver, so it runs only in a child."""

import os
from dataclasses import replace
from pathlib import Path

import torch

from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.findings import Finding, error, has_errors, note, warning
from ftlaunch.hardware.builds import version_of, which_build
from ftlaunch.hardware.compatibility import check_machine
from ftlaunch.hardware.host import available_memory, gib, read_host
from ftlaunch.hardware.machine import Gpu, Machine, Reading, TorchBuild
from ftlaunch.hardware.nvml import Card, health_of, hides_all, read_driver, visible_cards

LEAST_FREE_GIB = 1.0
"""With less, even a probe may not get its CUDA context."""


def read_machine(cpu_only: bool) -> Reading:
    machine = replace(read_host(), torch=_torch_build(), cpu_bf16=_cpu_has_bf16())
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards: list[Card] = []
    findings: list[Finding] = []
    if cpu_only:
        pass
    elif torch.backends.mps.is_available():
        machine = replace(machine, gpus=[_apple_gpu()])
    elif torch.version.hip and torch.cuda.is_available():
        machine = replace(machine, gpus=_amd_gpus(setting))
    elif not hides_all(setting):
        machine, cards, findings = _with_nvidia_gpus(machine, setting)
        if not machine.gpus and Path("/dev/kfd").exists():
            fix = "install a ROCm build of torch and join the `render` group, or set hardware.device=cpu"
            findings.append(warning("kernel_mismatch", "this machine has an AMD GPU that torch does not use", fix))
    elif read_driver().cards:
        findings.append(note("cpu", f"CUDA_VISIBLE_DEVICES={setting} hides every GPU, so only the CPU is used"))
    return Reading(machine, findings + check_machine(machine), any(card.is_exclusive for card in cards))


def _torch_build() -> TorchBuild:
    return TorchBuild(
        version=str(torch.__version__),
        cuda=torch.version.cuda,
        hip=torch.version.hip,
        arch_list=torch.cuda.get_arch_list(),
        nccl=torch.distributed.is_available() and torch.distributed.is_nccl_available(),
    )


def _cpu_has_bf16() -> bool:
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def _apple_gpu() -> Gpu:
    most = torch.mps.recommended_max_memory()
    return Gpu(name="Apple GPU", capability="", memory_gib=gib(most), free_gib=gib(min(most, available_memory())))


def _gpu_from_torch(index: int, capability: str, setting: str | None) -> Gpu:
    free, total = torch.cuda.mem_get_info(index)
    entries = setting.split(",") if setting else []
    entry = entries[index].strip() if index < len(entries) else str(index)
    name = torch.cuda.get_device_name(index)
    return Gpu(name=name, capability=capability, memory_gib=gib(total), free_gib=gib(free), id=entry)


def _amd_gpus(setting: str | None) -> list[Gpu]:
    targets = [torch.cuda.get_device_properties(index).gcnArchName for index in range(torch.cuda.device_count())]
    return [_gpu_from_torch(index, target.partition(":")[0], setting) for index, target in enumerate(targets)]


def cards_of_cuda(known: list[Card], setting: str | None) -> list[Card]:
    """Matches CUDA's GPUs with NVML's by UUID: CUDA numbers the fastest first, and NVML goes by the bus."""
    torch.cuda.init()
    by_uuid = {card.gpu.id[len("GPU-") :]: card for card in known}
    cards = []
    for index in range(torch.cuda.device_count()):
        properties = torch.cuda.get_device_properties(index)
        card = by_uuid.get(str(properties.uuid))
        total = gib(properties.total_memory)
        if card and card.gpu.memory_gib:
            cards.append(replace(card, gpu=replace(card.gpu, memory_gib=total, free_gib=min(total, card.gpu.free_gib))))
        else:
            cards.append(
                Card(index=index, gpu=_gpu_from_torch(index, f"{properties.major}.{properties.minor}", setting))
            )
    return cards


def _has_room(card: Card) -> bool:
    return card.gpu.free_gib >= LEAST_FREE_GIB and not (card.is_exclusive and card.other_pids)


def _left_out(card: Card) -> Finding:
    message = f"GPU {card.index} ({card.gpu.name}) is taken by other processes, and is left out"
    return warning("gpu_in_use", message, "see `nvidia-smi` for who holds it")


def _with_nvidia_gpus(machine: Machine, setting: str | None) -> tuple[Machine, list[Card], list[Finding]]:
    driver = read_driver()
    machine = replace(machine, driver=driver.version, driver_cuda=driver.cuda)
    cards, bad_entry = visible_cards(driver.cards, setting)
    findings = list(driver.findings)
    failure = None
    if built_for := machine.torch.cuda:
        try:
            cards = cards_of_cuda(driver.cards, setting)
        except RuntimeError as problem:
            failure = diagnose_exception(problem)
        else:
            findings = []
            # CUDA started, so the driver will do whatever NVML says: a forward-compatibility package is at work.
            if version_of(driver.cuda or "")[0] < version_of(built_for)[0]:
                machine = replace(machine, driver_cuda=built_for)
    if bad_entry and driver.cards and len(cards) < len((setting or "").split(",")):
        message = f"CUDA_VISIBLE_DEVICES={setting}: {bad_entry!r} is repeated or names no GPU; {len(cards)} are left"
        findings.append((warning if cards else error)("device_mismatch", message, "choose from `nvidia-smi -L`"))
    if len(cards) > 1 and any(card.is_mig for card in cards):
        cards = [next(card for card in cards if card.is_mig)]
        message = f"a run can use one MIG instance only, and takes {cards[0].gpu.id}"
        findings.append(warning("device_mismatch", message, "choose another with CUDA_VISIBLE_DEVICES"))
    if any(map(_has_room, cards)):  # Otherwise the probes say what is wrong.
        findings += [_left_out(card) for card in cards if not _has_room(card) and not card.is_lost]
        cards = [card for card in cards if _has_room(card) or card.is_lost]
    findings += [finding for card in cards for finding in health_of(card)]
    machine = replace(machine, gpus=[card.gpu for card in cards if not card.is_lost])
    if failure and cards and not has_errors(findings + check_machine(machine)):
        cause = "driver_mismatch" if failure.cause in ("unknown", "cuda_fault") else failure.cause
        fix = f"reboot, or {which_build(machine)}" if cause.endswith("_mismatch") else CAUSES[cause].fix
        findings.append(
            error(cause, f"torch cannot use the {cards[0].gpu.name}: {failure.evidence}", failure.fix or fix)
        )
    return machine, cards, findings
