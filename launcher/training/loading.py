"""Loads the model where a plan wants it, with its adapter and its fast paths."""

import re
from typing import Any

import torch
from transformers.distributed import DistributedConfig

from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.describe import empty_model
from ftlaunch.model.loading import DTYPES, load_weights
from ftlaunch.planning.plan import Plan


def load_for_training(folder: str, config: Config, plan: Plan, device: torch.device, *, trainable: bool) -> Any:
    """Weights that will be trained are fp32 whatever the precision; frozen ones are held in it."""
    placement: dict[str, Any] = {"device_map": "auto" if plan.strategy == "device_map" else {"": device}}
    if plan.strategy == "fsdp":
        placement = {"distributed_config": _sharding(folder, config, plan, trainable)}
    elif plan.device == "mps":
        placement = {}  # Moved below: loading straight onto MPS is slow.
    dtype = torch.float32 if trainable else DTYPES[plan.precision]
    with internals.sharding_on(plan.device):
        model = load_weights(folder, config, dtype, plan.quantization, attn_implementation=plan.attention, **placement)
    if plan.device == "mps":
        model.to(device)
    if plan.offload:
        internals.move_shards_to_host(model)
    if {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values())) and plan.strategy == "device_map":
        message = "device_map would put layers on the CPU or on disk, where they cannot be trained"
        raise refuse("out_of_memory", message, "use recipe=sft_qlora, or more GPUs")
    return model


def _sharding(folder: str, config: Config, plan: Plan, trainable: bool) -> Any:
    empty = empty_model(folder, config.model.trust_remote_code)
    # transformers' default plan knows only Llama's names, so each block that the model calls indivisible is added.
    blocks = [name for name, module in empty.named_modules() if type(module).__name__ in empty._no_split_modules]
    patterns = [re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in blocks]
    return DistributedConfig(
        fsdp_size=plan.processes,
        fsdp_plan=dict.fromkeys(patterns, "free_full_weight"),
        fsdp_cpu_offload=plan.offload,
        fsdp_mixed_precision=trainable and plan.precision == "bf16",
    )
