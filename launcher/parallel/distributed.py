"""Sets up a worker's device and its process group, so that a step gives the same bits each time."""

import logging
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ftlaunch.common.system import spills_gpu_memory
from ftlaunch.compute.cuda_attention import use_lean_attention
from ftlaunch.findings import refuse
from ftlaunch.hardware.environment import fixed_order_environment
from ftlaunch.planning.plan import Plan

# The supervisor's watchdog ends a hang. The process group must not end a slow save first.
COLLECTIVE_TIMEOUT = timedelta(hours=6)
GLOO_TRIAL = timedelta(seconds=20)
CUDA_VARIABLES = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "FLASH_ATTENTION_DETERMINISTIC": "1"}
log = logging.getLogger(__name__)


def set_up_device(plan: Plan, local_rank: int) -> torch.device:
    torch.set_num_threads(plan.threads)
    if plan.deterministic:
        os.environ.update(CUDA_VARIABLES | fixed_order_environment(plan.processes) | dict(os.environ))
        torch.use_deterministic_algorithms(True)  # With `warn_only`, SDPA would keep its racing backward pass.
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    if plan.device != "cuda":
        return torch.device(plan.device)
    torch.cuda.set_device(local_rank)
    use_lean_attention()
    if spills_gpu_memory():  # A plan that is too large must fail, so that it shrinks, and not crawl.
        for index in range(torch.cuda.device_count()) if plan.strategy == "device_map" else [local_rank]:
            free, total = torch.cuda.mem_get_info(index)
            torch.cuda.set_per_process_memory_fraction(free / total, index)
    return torch.device("cuda", local_rank)


def connect(plan: Plan, device: torch.device) -> None:
    """Starts the process group and makes one collective, which is when NCCL really connects."""
    backend = "cpu:gloo,cuda:nccl" if plan.offload else plan.backend  # FSDP's offloaded shards are reduced on the host.
    dist.init_process_group(backend, timeout=COLLECTIVE_TIMEOUT)
    count = torch.ones(1, device=device)
    dist.all_reduce(count)
    if count.item() != plan.processes:
        message = f"the first all-reduce counted {count.item():g} of {plan.processes} processes"
        raise refuse("communication", message, "set NCCL_P2P_DISABLE=1, and run `ftlaunch doctor` on each node")


def context_group(plan: Plan) -> Any:
    """The group of neighbouring ranks with which this one shares its examples; None if it has them alone."""
    if plan.context_parallel == 1:
        return None
    return dist.new_subgroups(plan.context_parallel, timeout=COLLECTIVE_TIMEOUT)[0]


def host_group(plan: Plan, device: torch.device) -> Any:
    """A gloo group beside NCCL's. None where gloo cannot connect, as when a node's name resolves to its loopback."""
    if plan.backend != "nccl":
        return None
    try:
        dist.barrier(dist.new_group(backend="gloo", timeout=GLOO_TRIAL))
        has_failed = False
    except RuntimeError:
        log.warning("gloo cannot connect, so small objects go over NCCL; GLOO_SOCKET_IFNAME may help", exc_info=True)
        has_failed = True
    failures = torch.tensor(float(has_failed), device=device)
    dist.all_reduce(failures)
    return None if failures.item() else dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT)
