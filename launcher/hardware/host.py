"""The host's memory and cores, within the limits that this process runs under."""

import importlib.metadata
import os
import platform
import re
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from ftlaunch.common.cgroup import find_cgroup, memory_cgroup
from ftlaunch.hardware.machine import Machine, TorchBuild
from ftlaunch.hardware.network import network_gb_per_second


def gib(size: int) -> float:
    return round(size / 2**30, 2)


def total_memory() -> int:
    total = int(psutil.virtual_memory().total)
    return min(total, memory_cgroup().memory_limit() or total)


def available_memory() -> int:
    """Bytes that processes here can still take."""
    available = int(psutil.virtual_memory().available)
    left = memory_cgroup().memory_left()
    return available if left is None else min(available, left)


def _physical_cores() -> int:
    """Those in this process's affinity mask. Two threads of one core share its arithmetic units."""
    if sys.platform != "linux":
        return psutil.cpu_count(logical=False) or 1
    cores = set()
    for cpu in os.sched_getaffinity(0):
        try:
            cores.add(Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text())
        except OSError:
            cores.add(str(cpu))
    return len(cores)


def _slurm_cores(environment: Mapping[str, str]) -> int | None:
    """What the job was given on this node; not every cluster enforces it."""

    def number(name: str) -> int:
        found = re.match(r"\d+", environment.get(name, ""))  # The tasks per node read like `2(x3)`.
        return int(found[0]) if found else 0

    for_tasks = number("SLURM_CPUS_PER_TASK") * (number("SLURM_TASKS_PER_NODE") or 1)
    return min(filter(None, (for_tasks, number("SLURM_CPUS_ON_NODE"))), default=None)


def usable_cores(environment: Mapping[str, str] = os.environ) -> int:
    limits = (_physical_cores(), find_cgroup("cpu").cpu_quota(), _slurm_cores(environment))
    return max(1, int(min(filter(None, limits))))


def _free_gib(path: str) -> float | None:
    try:
        return gib(shutil.disk_usage(path).free)
    except OSError:
        return None


def read_host() -> Machine:
    """The machine as far as it is known without importing torch: no devices."""
    return Machine(
        os="windows" if sys.platform == "win32" else "macos" if sys.platform == "darwin" else "linux",
        os_version=platform.mac_ver()[0] or None,
        processor="aarch64" if platform.machine().lower() in ("aarch64", "arm64") else "x86_64",
        host_memory_gib=gib(total_memory()),
        host_free_gib=gib(available_memory()),
        shared_memory_gib=_free_gib("/dev/shm") if sys.platform == "linux" else None,
        disk_free_gib=_free_gib("."),
        network_gb_per_second=network_gb_per_second(),
        cores=usable_cores(),
        torch=TorchBuild(version=importlib.metadata.version("torch")),
    )
