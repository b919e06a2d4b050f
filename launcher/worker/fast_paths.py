"""Gives a loaded model the kernels that its plan names and that prove themselves on it."""

from pkgutil import resolve_name
from typing import Any

import torch

from ftlaunch.compute.dropout import seed_dropout
from ftlaunch.compute.scoring import Scorer
from ftlaunch.findings import refuse, warning
from ftlaunch.model import internals
from ftlaunch.model.loading import DTYPES
from ftlaunch.planning.kernels import COMPILED, Kernel, kernels_of
from ftlaunch.planning.plan import Plan
from ftlaunch.training.context import Context


def fast_scorer(context: Context, model: Any) -> Scorer:
    """Returns the model's scorer, with each planned kernel that reproduces the plain result. Others get a note."""
    scorer = plain_scorer(model, context.plan, context.mesh.input_device(model))
    is_reference = not any(weight.requires_grad for weight in model.parameters())
    for kernel in kernels_of(context.planner_inputs, context.plan):
        if kernel is COMPILED and is_reference:
            continue
        with context.heartbeat.waiting():  # A proof may compile, or gather sharded weights.
            verdicts = install(kernel, scorer)
        if not ((verdicts and all(verdicts)) or is_reference):
            context.event("note", code="kernel", message=_fallback(kernel, verdicts))
    if context.mesh.context_group:
        _share_rows(context, scorer)
    return scorer


def _share_rows(context: Context, scorer: Scorer) -> None:
    """Turns on context parallelism, if the model gives the same scores with it on every rank."""
    is_packed = all(context.all_gather(scorer.packed))
    with context.heartbeat.waiting():
        is_proven = is_packed and scorer.try_sharing(context.mesh.context_group)
    internals.reshard(scorer.model)
    if all(context.all_gather(is_proven)):
        return
    scorer.context_group = None
    message = f"this {context.record.shape.model_type} model gives other scores when ranks share an example"
    fix = "set parallel.context=1"
    if context.config.parallel.context != "auto":
        raise refuse("model", message, fix)
    finding = warning("context_parallel", f"{message}, so each of them computes all of it", fix)
    context.warn(0, finding)


def plain_scorer(model: Any, plan: Plan, device: torch.device) -> Scorer:
    """Returns a scorer that computes in the plan's precision, with no kernel yet."""
    internals.autocast_experts()
    scorer = Scorer(internals.transformers_model(model.eval()))
    scorer.device = device
    scorer.dtype = DTYPES[plan.precision]
    if seed_dropout(scorer.model):
        scorer.dropout_seed = 0
    return scorer


def install(kernel: Kernel, scorer: Scorer) -> list[bool]:
    """Installs a kernel wherever it proves itself, and returns a verdict for each place where it was tried."""
    verdicts: list[bool] = resolve_name(f"ftlaunch.compute.{kernel.install}")(scorer)
    internals.reshard(scorer.model)
    return verdicts


def _fallback(kernel: Kernel, verdicts: list[bool]) -> str:
    if not verdicts:
        return f"the plan lists {kernel.name}, for which the loaded model has no place, so {kernel.otherwise}"
    where = f" in {verdicts.count(False)} of {len(verdicts)} places" if any(verdicts) else ""
    return f"{kernel.name} did not reproduce the plain result on this model and device{where}, so {kernel.otherwise}"
