"""A machine as the planner sees it. `doctor --json` prints this, and `hardware.profile` reads it."""

from dataclasses import dataclass, field, replace
from typing import Literal

from ftlaunch.findings import Finding

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class Gpu:
    name: str
    capability: str
    """`8.9` for CUDA, `gfx90a` for ROCm, empty for MPS."""
    memory_gib: float
    free_gib: float
    id: str = ""
    """What names this GPU in CUDA_VISIBLE_DEVICES: its UUID where known. Empty means its position in the list."""


@dataclass(frozen=True, kw_only=True)
class TorchBuild:
    version: str
    cuda: str | None = None
    hip: str | None = None
    arch_list: list[str] = field(default_factory=list)
    nccl: bool = False


@dataclass(frozen=True, kw_only=True)
class Machine:
    format: int = FORMAT
    os: Literal["linux", "windows", "macos"]
    os_version: str | None = None
    """Of macOS."""
    processor: Literal["x86_64", "aarch64"] = "x86_64"
    nodes: int = 1
    network_gb_per_second: float | None = None
    """From one node to others, over all of its adapters."""
    host_memory_gib: float
    """Host memory within the cgroup's limit."""
    host_free_gib: float | None = None
    shared_memory_gib: float | None = None
    """Free in /dev/shm."""
    disk_free_gib: float | None = None
    """Free where the working directory is."""
    cores: int = 1
    """Physical cores that this process may use."""
    cpu_bf16: bool = False
    """The CPU multiplies bf16 natively (AVX512-BF16 or AMX)."""
    driver: str | None = None
    driver_cuda: str | None = None
    """The newest CUDA version that the driver knows."""
    torch: TorchBuild
    peer_to_peer: Literal["ok", "broken", "absent"] = "absent"
    expandable_segments: bool = True
    """The driver supports torch's expandable memory segments, as some virtual GPUs do not."""
    gpus: list[Gpu] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)
    """Optional kernel packages that import cleanly, such as `flash_attn`."""

    @property
    def device(self) -> Literal["cuda", "mps", "cpu"]:
        """torch's device type; ROCm is `cuda` too."""
        return "cpu" if not self.gpus else "mps" if self.os == "macos" else "cuda"


@dataclass(frozen=True)
class Reading:
    machine: Machine
    findings: list[Finding]
    is_exclusive: bool
    """A GPU takes only one process at a time."""


def freest_first(machine: Machine) -> Machine:
    """Sorts the GPUs, since plans take them from the front. Each keeps its name, and like ones their order."""
    named = (replace(gpu, id=gpu.id or str(number)) for number, gpu in enumerate(machine.gpus))
    return replace(machine, gpus=sorted(named, key=lambda gpu: -round(gpu.free_gib)))
