"""Loads what a recipe is built from: the model, with its adapter and its fast paths."""

from contextlib import nullcontext
from typing import Any

import torch

from ftlaunch.compute.scoring import Scorer
from ftlaunch.data.batches import seed_of
from ftlaunch.model import internals, tensors
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.generation import start_like
from ftlaunch.model.layers import lora_targets, named_layers, short_names
from ftlaunch.model.loading import DTYPES, add_adapter, quantized_layers
from ftlaunch.model.loftq import start_with_loftq
from ftlaunch.model.partial import freeze, vision_targets
from ftlaunch.model.probe import Probe, not_causal, probe_model
from ftlaunch.parallel.loading import load_for_training
from ftlaunch.planning.memory import GIB
from ftlaunch.run import checkpoints
from ftlaunch.training.context import Context
from ftlaunch.training.recipe import Parts
from ftlaunch.worker.fast_paths import fast_scorer
from ftlaunch.worker.inputs import starting_weights


def load_parts(context: Context) -> tuple[Parts, bool]:
    """Loads what a recipe is built from, and says whether a pass may leave trainable weights without a gradient."""
    config = context.config
    is_new = context.job.from_step == 0
    folder = starting_weights(context).folder
    model, token_ids = _load(context, folder, trainable=not config.lora.enabled)
    model = model.requires_grad_(False) if config.lora.enabled else freeze(model, config)
    probe = _probe(context, model) if is_new or context.plan.strategy == "ddp" else None
    layers = None
    if config.lora.enabled:
        layers = _new_targets(context, model, probe) if probe and is_new else _stored_targets(context)
        torch.manual_seed(seed_of(config.train.seed))
        model = _adapt(context, model, token_ids, layers)
        if config.lora.init == "loftq" and is_new:
            start_with_loftq(model, folder)

    def load_reference() -> Scorer:
        reference, _ = _load(context, folder, trainable=False)
        return fast_scorer(context, reference.requires_grad_(False))

    # A pass without images leaves out what `train.vision` trains.
    may_skip = bool(probe and probe.may_skip(layers)) or config.train.vision != "frozen"
    return Parts(context, model, fast_scorer(context, model), load_reference), may_skip


def _load(context: Context, folder: str, *, trainable: bool) -> tuple[Any, list[int]]:
    """Returns the model with the run's vocabulary, and the tokens whose rows an adapter must train."""
    plan = context.plan
    pack_experts = bool(context.record.shape.expert_parameters)
    model = load_for_training(
        folder, context.config, plan, context.device, trainable=trainable, pack_experts=pack_experts
    )
    if plan.quantization != "none" and context.job.from_step == 0:
        size = model.get_memory_footprint() / GIB
        layers = len(quantized_layers(model))
        message = f"{layers} layers are quantized to {plan.quantization}; the weights take {size:.2f} GiB"
        context.event("note", message=message)
    # Every forward pass is progress: a long generation is not a hang.
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: context.heartbeat.beat())
    token_ids = apply_vocabulary(model, context.record.vocabulary)
    if context.record.shape.encoder_decoder:
        start_like(model, context.train_rows[0].labels)
    return model, token_ids


def _probe(context: Context, model: Any) -> Probe:
    """Probes the model, and refuses one that is not causal, unless the run is already under way."""
    device = context.mesh.input_device(model)
    precision = context.plan.precision
    autocast = nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])
    with context.mesh.joint_pass(), autocast:
        probe = probe_model(model, device)
    internals.reshard(model)
    if probe.sees_future and context.job.from_step == 0:
        raise not_causal(model)
    return probe


def _new_targets(context: Context, model: Any, probe: Probe) -> list[str]:
    """Returns the layers that a new run adapts."""
    targets = lora_targets(model, context.config.lora, probe.adaptable)
    left_out = named_layers(model, context.config.lora).keys() - targets.keys()
    if left_out:
        names = ", ".join(short_names(left_out))
        context.event("note", message=f"the adapter leaves out the layers where it would not work: {names}")
    return [*targets, *vision_targets(model, context.config)]


def _stored_targets(context: Context) -> list[str]:
    """Returns the layers that the checkpoint has an adapter for."""
    return tensors.adapted_layers(checkpoints.folder_of(context.run.checkpoints, context.job.from_step))


def _adapt(context: Context, model: Any, token_ids: list[int], layers: list[str]) -> Any:
    """Adds the adapter. A run that has begun trains tokens' rows only if its checkpoint has them."""
    step = context.job.from_step
    if step and not tensors.has_token_rows(checkpoints.folder_of(context.run.checkpoints, step)):
        token_ids = []
    adapted = add_adapter(model, context.config, token_ids, layers)
    if context.plan.offload:
        for weight in tensors.trainable(adapted).values():
            weight.data = weight.data.to(context.device)  # peft has put it beside the shards.
    return adapted
