"""Loads a model's weights where the plan wants them: on one device, spread over several, or sharded."""

import re
from typing import Any

import torch
from transformers.distributed import DistributedConfig

from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.describe import empty_model_for
from ftlaunch.model.layers import text_blocks
from ftlaunch.model.loading import DTYPES, load_weights
from ftlaunch.model.partial import saved_modules
from ftlaunch.parallel.frozen_shards import FrozenShards
from ftlaunch.planning.plan import Plan


def load_for_training(
    folder: str, config: Config, plan: Plan, device: torch.device, *, trainable: bool, pack_experts: bool = True
) -> Any:
    """Loads weights that will be trained in the plan's type for them, and frozen ones in its precision."""
    placement: dict[str, Any] = {"device_map": "auto" if plan.strategy == "device_map" else {"": device}}
    shards = None
    if plan.strategy == "fsdp" and config.lora.enabled:
        empty = empty_model_for(config, folder)
        shards = FrozenShards(empty, saved_modules(empty, config), device, plan)
        placement["on_weight"] = shards.keep_own_rows
    elif plan.strategy == "fsdp":
        placement = {"distributed_config": _sharding(folder, config, plan, trainable)}
    elif plan.device == "mps":
        placement = {}  # Moved below: loading straight onto MPS is slow.
    dtype = DTYPES[plan.weights if trainable else plan.precision]
    options = {"pack_experts": pack_experts, "attn_implementation": plan.attention, **placement}
    with internals.sharding_on(plan.device):
        model = load_weights(folder, config, dtype, plan.quantization, **options)
        if shards:
            shards.shard(model)
    if plan.device == "mps":
        model.to(device)
    if plan.offload and not shards:
        internals.move_shards_to_host(model)
    if {"cpu", "disk"} & set(map(str, getattr(model, "hf_device_map", {}).values())) and plan.strategy == "device_map":
        message = "device_map would put layers on the CPU or on disk, where they cannot be trained"
        raise refuse("out_of_memory", message, "use recipe=sft_qlora, or more GPUs")
    return model


def _sharding(folder: str, config: Config, plan: Plan, trainable: bool) -> Any:
    # transformers' default plan knows only Llama's names, so each of the model's blocks is added.
    blocks = text_blocks(empty_model_for(config, folder))
    patterns = [re.sub(r"\.\d+(?=\.|$)", ".*", name) for name in blocks]
    return DistributedConfig(
        fsdp_size=plan.shards,
        dp_replicate_size=plan.replicas,
        fsdp_plan=dict.fromkeys(patterns, "free_full_weight"),
        fsdp_cpu_offload=plan.offload,
        fsdp_mixed_precision=trainable and plan.precision == "bf16",
    )
