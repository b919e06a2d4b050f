"""Variables that set up torch's allocator and NCCL, for the workers and for the probes that vouch for them."""

import os

from ftlaunch.hardware.machine import Machine

ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
"""Three names for one setting."""


def allocator_environment(machine: Machine) -> dict[str, str]:
    """Passes differ in size, and segments that can grow keep that from fragmenting the GPU's memory."""
    can_expand = machine.device == "cuda" and machine.os == "linux" and machine.expandable_segments
    return {ALLOCATOR_VARIABLES[0]: "expandable_segments:True"} if can_expand else {}


def fixed_order_environment(ranks: int) -> dict[str, str]:
    """Keeps NCCL from sums in the switches, whose order it does not fix. Two numbers have one sum in any order."""
    return {"NCCL_ALGO": "Ring,Tree"} if ranks > 2 else {}


def unless_set_by_user(environment: dict[str, str]) -> dict[str, str]:
    """What users have set stands, except the switch that keeps corrupt copies away."""
    theirs = set(os.environ) - {"NCCL_P2P_DISABLE"}
    if theirs.intersection(ALLOCATOR_VARIABLES):
        theirs.update(ALLOCATOR_VARIABLES)
    return {name: value for name, value in environment.items() if name not in theirs}
