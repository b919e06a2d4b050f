"""What it takes for a step to give the same bits each time."""

import os
from typing import Any

import torch

from ftlaunch.planning.plan import Plan

CUDA_VARIABLES = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring", "FLASH_ATTENTION_DETERMINISTIC": "1"}


def make_deterministic() -> None:
    """Call before the device is used. An operator without a deterministic form then raises an error."""
    for name, value in CUDA_VARIABLES.items():
        os.environ.setdefault(name, value)
    # With `warn_only`, SDPA would keep its racing backward pass.
    torch.use_deterministic_algorithms(True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def ddp_arguments(plan: Plan) -> dict[str, Any]:
    """DDP regroups its buckets after a process's first step, unless it looks for unused parameters.

    Among three ranks or more, a gradient's place in its bucket decides the order of its sum. So the first step after
    a restart would round differently.
    """
    return {"ddp_find_unused_parameters": plan.deterministic and plan.processes > 2}
