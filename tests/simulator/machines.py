"""The simulated machines and their faults. The driver reads both from variables when a process first uses a GPU."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

IS_SIMULATED = "SIM_GPUS" in os.environ
FAULTS = {
    "invalid_image": "the kernel's binary does not suit the GPU, now and at every later launch",
    "launch_failure": "every later call in the process fails too",
    "lost": "a launch failure, after which the GPU is gone for all processes",
    "crash": "the driver takes the process down without a word",
    "full": "another process takes all free memory",
    "hang": "the call spins for ever",
}
OPTIMIZER_STEP = "_fused_adamw_"
"""Under LoRA, this kernel is launched once in each step."""


@dataclass(frozen=True)
class Fault:
    """Strikes at a process's `launch`th launch of `kernel`, an operator of torch or a function of NCCL."""

    kind: str
    kernel: str = OPTIMIZER_STEP
    launch: int = 1
    gpu: int = 0
    times: int = 1
    """How many processes it strikes."""

    def __post_init__(self):
        if self.kind not in FAULTS:
            raise ValueError(f"choose a fault from {', '.join(FAULTS)}")

    @classmethod
    def parse(cls, text):
        if not (match := re.fullmatch(r"(\w+)@(\w+):(\d+)", text)):
            raise ValueError(text)
        return cls(match[1], match[2], int(match[3]))


@dataclass(frozen=True)
class Machine:
    gpus: int
    name: str
    capability: int
    mib: int
    taken_mib: tuple[int, ...] = ()
    """What other processes hold on each GPU."""
    peers: str = "ok"
    """Direct copies between GPUs are `ok`, `absent`, or `broken`: they deliver garbage, and NCCL hangs on them."""
    driver: str = "580.82.07"
    driver_cuda: int = 13000
    has_virtual_memory: bool = True
    """A vGPU may lack the calls behind torch's expandable segments."""
    is_like_windows: bool = False
    """torch has no NCCL or FlashAttention but has code for a V100, and a full GPU spills into host memory."""
    hot_gpu: int = -1
    """NVML reports this GPU as throttled. It is no slower for that."""
    fault: Fault | None = None

    def variables(self, state):
        """`state` is a folder for what processes share: NCCL's buffers, lost GPUs and the faults that have struck."""
        Path(state).mkdir(exist_ok=True)
        fault = self.fault
        values = {
            "GPUS": self.gpus,
            "NAME": self.name,
            "CAPABILITY": self.capability,
            "MIB": self.mib,
            "TAKEN_MIB": " ".join(map(str, self.taken_mib)),
            "PEERS": self.peers,
            "DRIVER": self.driver,
            "DRIVER_CUDA": self.driver_cuda,
            "VIRTUAL_MEMORY": int(self.has_virtual_memory),
            "WINDOWS": int(self.is_like_windows),
            "HOT_GPU": self.hot_gpu,
            "FAULT": f"{fault.kind} {fault.kernel} {fault.launch} {fault.gpu} {fault.times}" if fault else "",
            "STATE": state,
        }
        return {f"SIM_{name}": str(value) for name, value in values.items()}


A100 = ("Simulated A100-SXM4-80GB", 80, 81152)
RTX_4090 = ("Simulated GeForce RTX 4090", 89, 24210)
V100 = ("Simulated Tesla V100-32GB", 70, 32494)
MACHINES = {
    "t4": Machine(1, "Simulated Tesla T4", 75, 15095),
    "h100": Machine(1, "Simulated H100 80GB HBM3", 90, 81090),
    "2xa100": Machine(2, *A100),
    "4xa100": Machine(4, *A100),
    "8xa100": Machine(8, *A100),
    "8xa100-old-driver": Machine(8, *A100, driver="525.85.12", driver_cuda=12000),
    "2x4090": Machine(2, *RTX_4090, peers="absent"),
    "2x4090-broken-p2p": Machine(2, *RTX_4090, peers="broken"),
    "2x4090-windows": Machine(2, *RTX_4090, peers="absent", is_like_windows=True),
    "2xv100-new-wheel": Machine(2, *V100),
    "2xv100-windows": Machine(2, *V100, peers="absent", is_like_windows=True),
}
