"""Gives a loaded model the kernels that its plan names and that prove themselves on it."""

from pkgutil import resolve_name
from typing import Any

from ftlaunch.compute.dropout import seed_dropout
from ftlaunch.compute.scoring import Scorer
from ftlaunch.model import internals
from ftlaunch.model.loading import DTYPES
from ftlaunch.planning.kernels import COMPILED, Kernel, kernels_of
from ftlaunch.training.context import Context


def fast_scorer(context: Context, model: Any) -> Scorer:
    """Returns the model's scorer, with each planned kernel that reproduces the plain result."""
    scorer = Scorer(internals.transformers_model(model.eval()))
    scorer.device = context.mesh.input_device(model)
    scorer.dtype = DTYPES[context.plan.precision]
    if seed_dropout(scorer.model):
        scorer.dropout_seed = 0
    is_reference = not any(weight.requires_grad for weight in model.parameters())
    for kernel in kernels_of(context.planner_inputs, context.plan):
        if kernel is COMPILED and is_reference:
            continue
        install = resolve_name(f"ftlaunch.compute.{kernel.install}")
        with context.heartbeat.waiting():  # A proof may compile, or gather sharded weights.
            verdicts = install(scorer)
        internals.reshard(model)
        if not (all(verdicts) or is_reference):
            context.event("note", code="kernel", message=_fallback(kernel, verdicts))
    return scorer


def _fallback(kernel: Kernel, verdicts: list[bool]) -> str:
    where = f" in {verdicts.count(False)} of {len(verdicts)} places" if any(verdicts) else ""
    return f"{kernel.name} did not reproduce the plain result on this model and device{where}, so {kernel.otherwise}"
