"""Loads the model where a plan wants it, with its adapter and its fast paths."""

import re
from contextlib import nullcontext
from typing import Any

import torch
from transformers.distributed import DistributedConfig

from ftlaunch.compute.scoring import Scorer
from ftlaunch.config.schema import Config
from ftlaunch.data.batches import seed_of
from ftlaunch.findings import refuse
from ftlaunch.model import internals, tensors
from ftlaunch.model.describe import empty_model_for
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.frozen_shards import FrozenShards
from ftlaunch.model.generation import start_like
from ftlaunch.model.layers import lora_targets, named_layers, short_names, text_blocks
from ftlaunch.model.loading import DTYPES, add_adapter, load_weights, quantized_layers
from ftlaunch.model.partial import freeze, saved_modules, vision_targets
from ftlaunch.model.probe import Probe, not_causal, probe_model
from ftlaunch.planning.memory import GIB
from ftlaunch.planning.plan import Plan
from ftlaunch.run import checkpoints
from ftlaunch.training.context import Context
from ftlaunch.training.fast_paths import fast_scorer
from ftlaunch.training.inputs import note_changed_code, starting_weights
from ftlaunch.training.recipe import Parts


def load_parts(context: Context) -> tuple[Parts, bool]:
    """Loads what a recipe is built from, and says whether a pass may leave trainable weights without a gradient."""
    config, step = context.config, context.job.from_step
    folder = starting_weights(context).folder
    model, token_ids = _load(context, folder, trainable=not config.lora.enabled)
    model = model.requires_grad_(False) if config.lora.enabled else freeze(model, config)
    probe = _probe(context, model) if step == 0 or context.plan.strategy == "ddp" else None
    layers = None
    if config.lora.enabled:
        layers = _new_targets(context, model, probe) if probe and step == 0 else _stored_targets(context)
        torch.manual_seed(seed_of(config.train.seed))
        model = _adapt(context, model, token_ids, layers)

    def load_reference() -> Scorer:
        return _scorer(context, _load(context, folder, trainable=False)[0].requires_grad_(False))

    note_changed_code(context)
    # A pass without images leaves out what `train.vision` trains.
    may_skip = bool(probe and probe.may_skip(layers)) or config.train.vision != "frozen"
    return Parts(context, model, _scorer(context, model), load_reference), may_skip


def _load(context: Context, folder: str, *, trainable: bool) -> tuple[Any, list[int]]:
    plan, packs = context.plan, bool(context.record.shape.expert_parameters)
    model = load_for_training(folder, context.config, plan, context.device, trainable=trainable, pack_experts=packs)
    if plan.quantization != "none" and context.job.from_step == 0:
        size = model.get_memory_footprint() / GIB
        layers = len(quantized_layers(model))
        context.event(
            "note", message=f"{layers} layers are quantized to {plan.quantization}; the weights take {size:.2f} GiB"
        )
    # Every forward pass is progress: a long generation is not a hang.
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: context.heartbeat.beat())
    token_ids = apply_vocabulary(model, context.record.vocabulary)
    if context.record.shape.encoder_decoder:
        start_like(model, context.train_rows[0].labels)
    return model, token_ids


def _input_device(context: Context, model: Any) -> torch.device:
    return context.device if context.plan.strategy == "fsdp" else model.get_input_embeddings().weight.device


def _probe(context: Context, model: Any) -> Probe:
    """Probes the model, and refuses one that is not causal, unless the run is already under way."""
    device, precision = _input_device(context, model), context.plan.precision
    autocast = nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
    with context.heartbeat.waiting() if context.plan.strategy == "fsdp" else nullcontext(), autocast:
        probe = probe_model(model, device)
    internals.reshard(model)
    if probe.sees_future and context.job.from_step == 0:
        raise not_causal(model)
    return probe


def _new_targets(context: Context, model: Any, probe: Probe) -> list[str]:
    targets = lora_targets(model, context.config.lora, probe.adaptable)
    if left_out := named_layers(model, context.config.lora).keys() - targets.keys():
        names = ", ".join(short_names(left_out))
        context.event("note", message=f"the adapter leaves out the layers where it would not work: {names}")
    return [*targets, *vision_targets(model, context.config)]


def _stored_targets(context: Context) -> list[str]:
    return tensors.adapted_layers(checkpoints.folder_of(context.run.checkpoints, context.job.from_step))


def _adapt(context: Context, model: Any, token_ids: list[int], layers: list[str]) -> Any:
    step = context.job.from_step
    if step and not tensors.has_token_rows(checkpoints.folder_of(context.run.checkpoints, step)):
        token_ids = []  # Under FSDP, 0.1.0 did not look for tokens that the model has never learned.
    adapted = add_adapter(model, context.config, token_ids, layers)
    for weight in tensors.trainable(adapted).values() if context.plan.offload else ():
        weight.data = weight.data.to(context.device)  # peft has put it beside the shards.
    return adapted


def _scorer(context: Context, model: Any) -> Scorer:
    return fast_scorer(context, model, _input_device(context, model))


def load_for_training(
    folder: str, config: Config, plan: Plan, device: torch.device, *, trainable: bool, pack_experts: bool = True
) -> Any:
    """Loads weights that will be trained in fp32, and frozen ones in the plan's precision."""
    placement: dict[str, Any] = {"device_map": "auto" if plan.strategy == "device_map" else {"": device}}
    shards = None
    if plan.strategy == "fsdp" and config.lora.enabled:
        empty = empty_model_for(config, folder)
        shards = FrozenShards(empty, saved_modules(empty, config), device, plan.offload)
        placement["on_weight"] = shards.keep_own_rows
    elif plan.strategy == "fsdp":
        placement = {"distributed_config": _sharding(folder, config, plan, trainable)}
    elif plan.device == "mps":
        placement = {}  # Moved below: loading straight onto MPS is slow.
    dtype = torch.float32 if trainable else DTYPES[plan.precision]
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
        fsdp_size=plan.processes,
        fsdp_plan=dict.fromkeys(patterns, "free_full_weight"),
        fsdp_cpu_offload=plan.offload,
        fsdp_mixed_precision=trainable and plan.precision == "bf16",
    )
