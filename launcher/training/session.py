"""Loads the model, builds the recipe, trains, and writes the result."""

import sys
from typing import Any

import torch

from ftlaunch.common.system import keep_freed_memory
from ftlaunch.common.user_code import load_object
from ftlaunch.compute.fused_lora import fuse_feed_forward, fuse_lora
from ftlaunch.compute.fused_norms import fuse_norms
from ftlaunch.compute.scoring import Scorer
from ftlaunch.data.batches import seed_of
from ftlaunch.findings import refuse
from ftlaunch.model import internals
from ftlaunch.model.embeddings import apply_vocabulary
from ftlaunch.model.loading import add_adapter, freeze_all_but_text, quantized_layers
from ftlaunch.planning.memory import GIB
from ftlaunch.processes.heartbeat import HeartbeatWriter
from ftlaunch.run.job import Job
from ftlaunch.training.arguments import common_arguments
from ftlaunch.training.between_steps import BetweenSteps, StopTraining
from ftlaunch.training.context import Context
from ftlaunch.training.loading import load_for_training
from ftlaunch.training.recipe import Parts, Recipe
from ftlaunch.training.result import write_model, write_samples


def run_session(job: Job, heartbeat: HeartbeatWriter) -> str:
    context = Context(job, heartbeat)
    sys.path.append(context.record.working_directory)  # for rewards and recipes named as modules
    recipe = build_recipe(context)
    if job.plan.device == "cpu":
        keep_freed_memory()
    if job.from_step == 0:
        write_samples(context, recipe.model, trained=False)
    between_steps = BetweenSteps(recipe)
    recipe.add_callback(between_steps)
    try:
        recipe.train()
        raise RuntimeError(f"the trainer stopped by itself at step {recipe.state.global_step}")
    except StopTraining as leave:
        exit_reason = str(leave)
    if exit_reason == "finished":
        if context.config.train.keep_best:
            between_steps.saver.restore_best()
        write_model(context, recipe.model)
        write_samples(context, recipe.model, trained=True)
        context.gather(None)
    return exit_reason


def build_recipe(context: Context) -> Recipe:
    config = context.config
    model, token_ids = _load(context, trainable=not config.lora.enabled)
    if config.lora.enabled:
        torch.manual_seed(seed_of(config.train.seed))
        model = _adapt(context, model, token_ids)
    else:
        freeze_all_but_text(model)

    def load_reference() -> Scorer:
        return _scorer(context, _load(context, trainable=False)[0].requires_grad_(False))

    parts = Parts(context, model, _scorer(context, model), load_reference)
    arguments = common_arguments(config, context.plan, context.record.total_steps, context.job.scratch)
    recipe: Recipe = load_object(config.trainer, "recipe").build(parts, arguments)
    recipe.attach(parts)
    return recipe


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
