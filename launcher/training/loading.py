"""Loads the model where a plan wants it, with its adapter and its fast paths."""

import re
from typing import Any

import torch
from transformers.distributed import DistributedConfig

from ftlaunch.compute.fused_lora import fuse_feed_forward, fuse_lora
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.scoring import Scorer
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import seed_of
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.describe import empty_model
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.loading import DTYPES, add_adapter, freeze_all_but_text, load_weights, quantized_layers
from ftlaunch.planning.memory import GIB
from ftlaunch.planning.plan import Plan
from ftlaunch.training.context import Context
from ftlaunch.training.recipe import Parts


def load_parts(context: Context) -> Parts:
    config = context.config
    model, token_ids = _load(context, trainable=not config.lora.enabled)
    if config.lora.enabled:
        torch.manual_seed(seed_of(config.train.seed))
        model = _adapt(context, model, token_ids)
    else:
        freeze_all_but_text(model)

    def load_reference() -> Scorer:
        return _scorer(context, _load(context, trainable=False)[0].requires_grad_(False))

    return Parts(context, model, _scorer(context, model), load_reference)


def _load(context: Context, *, trainable: bool) -> tuple[Any, list[int]]:
    plan = context.plan
    model = load_for_training(context.job.weights, context.config, plan, context.device, trainable=trainable)
    if plan.quantization != "none" and context.job.from_step == 0:
        size = model.get_memory_footprint() / GIB
        layers = len(quantized_layers(model))
        context.event(
            "note", message=f"{layers} layers are quantized to {plan.quantization}; the weights take {size:.2f} GiB"
        )
    # Every forward pass is progress: a long generation is not a hang.
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: context.heartbeat.beat())
    return model, apply_vocabulary(model, context.record.vocabulary)


def _adapt(context: Context, model: Any, token_ids: list[int]) -> Any:
    strategy = context.plan.strategy
    if strategy == "fsdp" and token_ids:
        message = "this base model has never learned its template's tokens, and LoRA cannot teach them under FSDP"
        raise refuse("strategy", message, "use the model's instruct version, strategy=ddp, or recipe=sft_full")
    adapted = add_adapter(model, context.config, token_ids)
    if strategy in ("single", "ddp") and context.config.train.fast:
        fuse_lora(adapted)
        fuse_feed_forward(adapted)
        fuse_norms(adapted)
    return adapted


def _scorer(context: Context, model: Any) -> Scorer:
    scorer, plan = Scorer(internals.transformers_model(model.eval())), context.plan
    device = model.get_input_embeddings().weight.device if plan.strategy != "fsdp" else context.device
    if context.config.train.fast and plan.strategy in ("single", "ddp"):
        scorer.try_fused_head(device)
    with context.heartbeat.waiting():  # Under FSDP, each forward pass gathers weights.
        if plan.packing and not scorer.try_packing(device):
            message = "packed examples did not reproduce this model's padded results, so rows are padded"
            context.event("note", message=message)
    internals.reshard(model)
    return scorer


def load_for_training(folder: str, config: Config, plan: Plan, device: torch.device, *, trainable: bool) -> Any:
    """Loads weights that will be trained in fp32, and frozen ones in the plan's precision."""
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
