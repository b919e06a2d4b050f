"""`recovery.drill`: which faults to inject, and when. The worker's side is in `guards/drills.py`."""

import re
from dataclasses import dataclass

from ftlaunch.findings import did_you_mean, refuse

# What the libraries say when the real thing happens.
MESSAGES = {
    "out_of_memory": "CUDA out of memory. Tried to allocate 2.00 GiB",
    "host_out_of_memory": "DefaultCPUAllocator: can't allocate memory: you tried to allocate 8589934592 bytes",
    "cuda_fault": "CUDA error: unspecified launch failure",
    "gpu_lost": "CUDA error: uncorrectable ECC error encountered",
    "communication": "NCCL error: remote process exited or there was a network error",
    "network": "HTTPSConnectionPool(host='huggingface.co', port=443): Max retries exceeded",
    "kernel_mismatch": "CUDA error: no kernel image is available for execution on the device",
    "driver_mismatch": "CUDA driver version is insufficient for CUDA runtime version",
    "index_out_of_range": "CUDA error: device-side assert triggered",
    "device_mismatch": "Expected all tensors to be on the same device, but found at least two devices",
    "precision": "Attempting to unscale FP16 gradients.",
    "nondeterministic": "put_ does not have a deterministic implementation",
    "disk_full": "[Errno 28] No space left on device",
    "access": "[Errno 13] Permission denied",
    "unknown": "something unforeseen",
}
QUIET = ("diverged", "silent_corruption", "flipped_bit", "diverging_replica", "straggler")
FAULTS = (*MESSAGES, "nonfinite", "hang", "crash", "crash_in_save", "leak", *QUIET)


@dataclass(frozen=True)
class Drill:
    fault: str
    step: int
    times: int


def parse_drills(text: str | None) -> list[Drill]:
    """`FAULT@STEP` fires once in a run, and `FAULT@STEPx3` the first three times that the step is tried."""
    drills = []
    for word in re.findall(r"[^,\s\[\]]+", text or ""):
        match = re.fullmatch(r"(\w+)@([1-9]\d*)(?:x([1-9]\d*))?", word)
        if not match:
            raise refuse("config", f"recovery.drill cannot read {word!r}", "write FAULT@STEP, such as cuda_fault@20")
        if match[1] not in FAULTS:
            fix = did_you_mean(match[1], FAULTS, f"choose from {', '.join(FAULTS)}", f"{{}}@{match[2]}")
            raise refuse("config", f"recovery.drill knows no fault {match[1]!r}", fix)
        drills.append(Drill(match[1], int(match[2]), int(match[3] or 1)))
    return drills
