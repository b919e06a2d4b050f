"""Tries the largest micro-batches on the GPU before the first step, so that a measured peak settles the plan."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from ftlaunch.compute.passes import enable_checkpointing
from ftlaunch.compute.scoring import host_batch
from ftlaunch.data.store import IGNORE_INDEX, Examples
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.model import internals, tensors
from ftlaunch.model.loading import free_memory
from ftlaunch.planning.fallbacks import shrink
from ftlaunch.planning.memory import GIB, optimizer_bytes
from ftlaunch.planning.plan import Plan
from ftlaunch.planning.planner import HEADROOM, hopeful_plans
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.recipe import Recipe, is_built_in


def rehearse(recipe: Recipe) -> None:
    """Leaves in `recipe.plan` the fastest plan that was seen to fit. No weight changes."""
    context, planned = recipe.context, recipe.plan
    context.heartbeat.beat(Phase.WARMING_UP)
    plan, peak = _first_that_fits(recipe)
    context.heartbeat.beat(Phase.LOADING)
    if _passes_of(plan) != _passes_of(planned):
        message = f"a rehearsal of the longest examples took {peak:.1f} GiB with {_passes_of(plan)}"
        plan = replace(plan, reasons=[*planned.reasons, f"In place of {_passes_of(planned)}: {message}."])
        context.event("note", code="rehearsal", message=f"{message}, so that replaces {_passes_of(planned)}")
    recipe.plan = replace(plan, memory=replace(plan.memory, measured_gib=round(peak, 2)))
    context.event("rehearsal", plan=asdict(recipe.plan))


def _first_that_fits(recipe: Recipe) -> tuple[Plan, float]:
    context, plan = recipe.context, recipe.plan
    most_gib = HEADROOM * plan.memory.available_gib
    for hopeful in _hopeful(recipe):
        if (peak := max(context.all_gather(_peak_gib(recipe, hopeful, can_retry=True)))) <= most_gib:
            return hopeful, peak
    while True:
        leaner = _leaner_in_place(recipe, plan)
        # Under FSDP, the other ranks would wait in a collective for the one that ran out.
        peak = max(context.all_gather(_peak_gib(recipe, plan, can_retry=bool(leaner) and plan.strategy != "fsdp")))
        # A run that is under way keeps a plan that works at all: another one would round differently.
        if not leaner or peak <= most_gib or (context.job.from_step and peak < np.inf):
            return plan, peak
        plan = leaner


def _is_rehearsed_whole(recipe: Recipe) -> bool:
    """A user's recipe may keep state, and sampling would call the rewards. Those only get the model's own pass."""
    return is_built_in(recipe) and not recipe.context.config.task_spec.generates


def _hopeful(recipe: Recipe) -> list[Plan]:
    context = recipe.context
    has_run_out = any(event.get("action") == "shrink" for event in context.run.events("failure"))
    if context.job.from_step or has_run_out or context.plan.strategy == "fsdp" or not _is_rehearsed_whole(recipe):
        return []
    return hopeful_plans(context.planner_inputs, context.plan)


def _leaner_in_place(recipe: Recipe, plan: Plan) -> Plan | None:
    """None where the next leaner plan needs other workers, which the supervisor starts."""
    size = max(map(len, _largest_micro_batches(recipe, plan)))
    leaner = (shrink(recipe.context.planner_inputs, plan, size) or [None])[0]
    return leaner if leaner and (leaner.strategy, leaner.offload) == (plan.strategy, plan.offload) else None


def _passes_of(plan: Plan) -> str:
    checkpointing = " under gradient checkpointing" * plan.gradient_checkpointing
    offload = ", with activations in host memory" * plan.activation_offload
    return f"passes of up to {plan.micro_batch_size} examples and {plan.token_budget} tokens{checkpointing}{offload}"


def _largest_micro_batches(recipe: Recipe, plan: Plan) -> Iterator[list[int]]:
    """As many of the longest examples as a pass takes; and one example more, each as long as it then can be."""
    config = recipe.context.config
    lengths = recipe.context.train_rows.lengths + config.grpo.max_completion_length * config.task_spec.generates
    order = np.argsort(-lengths, kind="stable")
    count = max(1, min(plan.micro_batch_size, plan.token_budget // int(lengths[order[0]])))
    yield np.resize(order, count).tolist() if config.task_spec.generates else order[:count].tolist()
    shorter = order[lengths[order] <= plan.token_budget // (count + 1)][: count + 1]
    if count < plan.micro_batch_size and lengths[shorter].sum() > lengths[order[:count]].sum():
        yield shorter.tolist()


def _peak_gib(recipe: Recipe, plan: Plan, can_retry: bool) -> float:
    """Of this rank's fullest GPU, with what the driver and NCCL have taken since planning. Infinite if it ran out."""
    devices = {weight.device for weight in recipe.model.parameters() if weight.is_cuda} | {recipe.context.device}
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    try:
        _run_passes(recipe, plan)
        peaks = []
        for device in devices:
            room = torch.cuda.memory_reserved(device) + torch.cuda.mem_get_info(device)[0]
            peaks.append(torch.cuda.max_memory_allocated(device) / GIB + max(0, plan.memory.available_gib - room / GIB))
    except RuntimeError as problem:
        if not can_retry or diagnose_exception(problem).cause != "out_of_memory":
            raise
        peaks = [np.inf]
    recipe.model.eval().zero_grad()
    internals.reshard(recipe.model)
    free_memory()
    for device in devices:  # The first step reports its own peak.
        torch.cuda.reset_peak_memory_stats(device)
    return max(peaks)


def _run_passes(recipe: Recipe, plan: Plan) -> None:
    context, model = recipe.context, recipe.model.train()
    if plan.gradient_checkpointing:
        enable_checkpointing(recipe.scorer.model, plan.activation_offload)
    state = list(_hold_training_state(recipe, plan))
    for rows in _largest_micro_batches(recipe, plan):
        context.heartbeat.micro_batch_size = len(rows)
        with context.heartbeat.waiting():
            with recipe.trainer.accelerator.autocast():
                if _is_rehearsed_whole(recipe):
                    loss = recipe.loss(model, [item.value for item in recipe.items(context.train_rows, rows)])
                else:
                    loss = model(**_plain_batch(recipe, context.train_rows, rows), fused_lm_head=True).log_probs.sum()
            loss.backward()
    state.clear()


def _hold_training_state(recipe: Recipe, plan: Plan) -> Iterator[Tensor]:
    """Allocates the gradients, and yields stand-ins for the optimizer's state and DDP's buckets."""
    per_weight = optimizer_bytes(recipe.context.config) + 4 * (plan.strategy == "ddp")
    for weight in recipe.model.parameters():
        if weight.requires_grad and (local := tensors.local(weight)).is_cuda:
            weight.grad = torch.zeros_like(weight)
            yield torch.empty(int(per_weight * local.numel()), dtype=torch.uint8, device=local.device)


def _plain_batch(recipe: Recipe, examples: Examples, rows: list[int]) -> dict[str, np.ndarray]:
    config, sequences, labels = recipe.context.config, [], []
    for each in map(examples.__getitem__, rows):
        if config.task_spec.generates:
            completion = [each.input_ids[-1]] * config.grpo.max_completion_length
            sequences.append([*each.input_ids, *completion])
            labels.append([IGNORE_INDEX] * len(each.input_ids) + completion)
        else:
            sequences += filter(None, (each.input_ids, each.rejected_ids))
            labels += filter(None, (each.labels, each.rejected_labels))
    return host_batch(sequences, labels)
