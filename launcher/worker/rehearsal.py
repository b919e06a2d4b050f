"""Tries the largest micro-batches on the GPU before the first step, so that a measured peak settles the plan."""

from collections.abc import Iterator
from dataclasses import asdict, replace

import numpy as np
import torch
from torch import Tensor

from ftlaunch.compute.scoring import host_batch
from ftlaunch.data.store import IGNORE_INDEX, Examples
from ftlaunch.failures.diagnosis import diagnose_exception
from ftlaunch.model import internals, tensors
from ftlaunch.model.loading import free_memory
from ftlaunch.planning.fallbacks import shrink
from ftlaunch.planning.memory import GIB, optimizer_bytes
from ftlaunch.planning.plan import Plan, weight_width
from ftlaunch.planning.planner import HEADROOM, faster_candidates
from ftlaunch.processes.heartbeat import Phase
from ftlaunch.training.memory_savings import use_memory_savings
from ftlaunch.training.recipe import Recipe


def rehearse(recipe: Recipe) -> None:
    """Leaves in `recipe.plan` the fastest plan that was seen to fit. No weight changes."""
    context = recipe.context
    planned = recipe.plan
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
    """Tries faster plans, then the planned one, then leaner ones. Returns the first that fits, and its peak."""
    context = recipe.context
    plan = recipe.plan
    most_gib = HEADROOM * plan.memory.available_gib
    for faster in _faster_plans(recipe):
        peak = max(context.all_gather(_peak_gib(recipe, faster, can_retry=True)))
        if peak <= most_gib:
            return faster, peak
    while True:
        leaner = _leaner_in_place(recipe, plan)
        can_retry = leaner is not None and not plan.has_joint_passes
        peak = max(context.all_gather(_peak_gib(recipe, plan, can_retry)))
        # A run that is under way keeps a plan that works at all: another one would round differently.
        if not leaner or peak <= most_gib or (context.job.from_step and peak < np.inf):
            return plan, peak
        plan = leaner


def _is_rehearsed_whole(recipe: Recipe) -> bool:
    """Says whether the rehearsal may call `loss`. Other recipes only get the model's own pass."""
    return recipe.is_pure and recipe.context.config.task_spec.has_labels


def _faster_plans(recipe: Recipe) -> list[Plan]:
    """Returns the plans that the estimate ruled out only narrowly, for a new run whose peak can be measured."""
    context = recipe.context
    has_run_out = any(event.get("action") == "shrink" for event in context.run.events("failure"))
    if context.job.from_step or has_run_out or not _is_rehearsed_whole(recipe):
        return []
    return faster_candidates(context.planner_inputs, context.plan)


def _leaner_in_place(recipe: Recipe, plan: Plan) -> Plan | None:
    """Returns the next leaner plan; None if that needs other workers, which the supervisor starts."""
    size = max(map(len, _largest_micro_batches(recipe, plan)))
    smaller = shrink(recipe.context.planner_inputs, plan, size)
    if not smaller:
        return None
    leaner, _ = smaller
    return leaner if (leaner.layout, leaner.offload) == (plan.layout, plan.offload) else None


def _passes_of(plan: Plan) -> str:
    words = f"passes of up to {plan.micro_batch_size} examples and {plan.token_budget} tokens"
    if plan.gradient_checkpointing:
        words += f" under {'selective' if plan.keeps_attention else 'gradient'} checkpointing"
    if plan.tiled_feed_forward:
        words += ", in tiles"
    if plan.activation_offload:
        words += ", with activations in host memory"
    return words


def _added_tokens(recipe: Recipe) -> int:
    """Returns by how much a step may lengthen a row."""
    return recipe.context.config.workload.generated_tokens + recipe.context.record.data.added_prompt_tokens


def _largest_micro_batches(recipe: Recipe, plan: Plan) -> Iterator[list[int]]:
    """Yields as many of the longest examples as a pass takes; and one example more, each as long as it then can be."""
    examples = recipe.context.train_rows
    added = _added_tokens(recipe)

    def longest(count: int, at_most: float = np.inf) -> list[int]:
        rows = examples.longest(count, at_most - added)
        return [row for row in rows for _ in range(recipe.context.config.workload.group_size)][:count]

    def tokens_of(rows: list[int]) -> int:
        return int(examples.lengths[rows].sum()) + added * len(rows)

    count = max(1, min(plan.micro_batch_size, plan.token_budget // tokens_of(longest(1))))
    yield longest(count)
    shorter = longest(count + 1, plan.token_budget // (count + 1))
    if count < plan.micro_batch_size and tokens_of(shorter) > tokens_of(longest(count)):
        yield shorter


def _peak_gib(recipe: Recipe, plan: Plan, can_retry: bool) -> float:
    """Measures the peak of this rank's fullest GPU, with what the driver and NCCL have taken since planning.

    It is infinite if memory ran out and `can_retry`.
    """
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
    context = recipe.context
    model = recipe.model.train()
    use_memory_savings(recipe.scorer, plan)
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
    per_weight = optimizer_bytes(recipe.context.config, plan.weights)
    if plan.strategy == "ddp":
        per_weight += weight_width(plan.weights)
    for weight in recipe.model.parameters():
        if weight.requires_grad and (local := tensors.local(weight)).is_cuda:
            weight.grad = torch.zeros_like(weight)
            yield torch.empty(int(per_weight * local.numel()), dtype=torch.uint8, device=local.device)


def _plain_batch(recipe: Recipe, examples: Examples, rows: list[int]) -> dict[str, np.ndarray]:
    """Returns these rows' sequences, each with as many tokens after it as a step may generate."""
    generated_tokens = _added_tokens(recipe)
    sequences = []
    labels = []
    for example in map(examples.__getitem__, rows):
        generated = [example.input_ids[-1]] * generated_tokens
        sequences.append([*example.input_ids, *generated] if generated else example.input_ids)
        labels.append([*(example.labels or [IGNORE_INDEX] * len(example.input_ids)), *generated])
        if example.rejected_ids and example.rejected_labels:
            sequences.append(example.rejected_ids)
            labels.append(example.rejected_labels)
    return host_batch(sequences, labels)
