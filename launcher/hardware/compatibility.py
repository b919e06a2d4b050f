"""Whether a driver, a build of torch and a GPU suit each other. Pure: it also judges stored profiles."""

from collections.abc import Iterator

from ftlaunch.findings import Finding, error, warning
from ftlaunch.hardware.builds import driver_for, has_cubin, has_ptx, version_of, which_build
from ftlaunch.hardware.machine import Gpu, Machine

AMD_WITH_BF16 = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
FIRST_MACOS_WITH_BF16 = (14, 0)
LEAST_SHARED_MEMORY_GIB = 0.5
LEAST_DISK_GIB = 1.0


def check_machine(machine: Machine) -> list[Finding]:
    findings = list(_check_room(machine))
    if machine.device == "cuda":
        findings += _check_rocm(machine) if _is_amd(machine.gpus[0]) else _check_cuda(machine)
    return findings


def supports_bf16(machine: Machine) -> bool:
    """Native bf16 on every device. `torch.cuda.is_bf16_supported()` counts emulation, so it is not asked."""
    if machine.device == "mps":
        return version_of(machine.os_version or "") >= FIRST_MACOS_WITH_BF16
    return all(map(_has_bf16, machine.gpus)) if machine.gpus else machine.cpu_bf16


def _is_amd(gpu: Gpu) -> bool:
    return gpu.capability.startswith("gfx")


def _has_bf16(gpu: Gpu) -> bool:
    return gpu.capability.startswith(AMD_WITH_BF16) if _is_amd(gpu) else version_of(gpu.capability) >= (8, 0)


def _kinds(machine: Machine) -> list[Gpu]:
    return list({gpu.capability: gpu for gpu in machine.gpus}.values())


def _check_cuda(machine: Machine) -> Iterator[Finding]:
    torch = machine.torch
    fix = which_build(machine)
    if not torch.cuda:
        message = f"torch {torch.version} is built without CUDA, so it cannot use the {machine.gpus[0].name}"
        yield error("kernel_mismatch", message, f"{fix}; to train on the CPU instead, set hardware.device=cpu")
        return
    if not machine.driver_cuda:
        yield error("driver_mismatch", f"no NVIDIA driver answers for the {machine.gpus[0].name}", fix)
        return
    driver = version_of(machine.driver_cuda)
    wheel = version_of(torch.cuda)
    versions = f"the driver supports CUDA {machine.driver_cuda}, and torch {torch.version} is built for {torch.cuda}"
    if driver[0] < wheel[0]:  # Within one major version, any driver will do.
        other_way = "" if "NVIDIA driver" in fix else f", or update the driver to {driver_for(torch.cuda)}"
        yield error("driver_mismatch", versions, fix + other_way)
    for gpu in _kinds(machine):
        if not torch.arch_list or has_cubin(torch.arch_list, gpu.capability):
            continue
        lacks = f"torch has no machine code for the {gpu.name} (capability {gpu.capability})"
        if not has_ptx(torch.arch_list, gpu.capability):
            yield error("kernel_mismatch", f"{lacks}, only for {', '.join(torch.arch_list)}", fix)
        elif driver < wheel:
            yield error("kernel_mismatch", f"{lacks}, and its PTX is too new to compile: {versions}", fix)
        else:
            yield warning("kernel_mismatch", f"{lacks}; the driver will compile its PTX, which can take minutes", fix)


def _check_rocm(machine: Machine) -> Iterator[Finding]:
    torch = machine.torch
    fix = "install the ROCm build of torch for this GPU, from https://pytorch.org/get-started/locally/"
    if not torch.hip:
        yield error("kernel_mismatch", f"torch {torch.version} is built without ROCm", fix)
        return
    built = [arch.partition(":")[0] for arch in torch.arch_list]
    if not built or any("generic" in arch for arch in built):  # A generic target covers a family; the probe decides.
        return
    for gpu in _kinds(machine):
        if gpu.capability not in built:
            message = f"torch has no code for the {gpu.name} ({gpu.capability}), only for {', '.join(built)}"
            yield error("kernel_mismatch", message, fix)


def _check_room(machine: Machine) -> Iterator[Finding]:
    shared = machine.shared_memory_gib
    disk = machine.disk_free_gib
    if shared is not None and shared < LEAST_SHARED_MEMORY_GIB and len(machine.gpus) > 1:
        message = f"/dev/shm has {shared * 1024:.0f} MiB free, and NCCL passes data between GPUs through it"
        yield warning("host_out_of_memory", message, "start the container with --shm-size=8g or --ipc=host")
    if disk is not None and disk < LEAST_DISK_GIB:
        message = f"the working directory's disk has {disk * 1024:.0f} MiB free"
        yield warning("disk_full", message, "free some space, or put run.dir on another disk")
