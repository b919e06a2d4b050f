"""Holds the plan's estimate for each way to save memory against the allocator's peak, on a GPU or the simulator.

Both leave out the plan's allowances for the driver and for fragmentation. LoRA's rows count the activations alone, and
those of full training all tensors.
"""

import argparse
from dataclasses import replace
from typing import Any

import torch
from modelling.steps import Job, our_trainer

from ftlaunch.model.loading import free_memory
from ftlaunch.planning.memory import ALLOCATOR_SLACK, estimate
from ftlaunch.planning.planner import make_plan

MIB = 2**20
TILES = {"tiled_feed_forward": True}
CHECKPOINTS = {"gradient_checkpointing": True}
SELECTIVE = TILES | CHECKPOINTS | {"keeps_attention": True}
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "none": ("sft_lora", {}),
    "tiles": ("sft_lora", TILES),
    "checkpoints": ("sft_lora", CHECKPOINTS),
    "checkpoints, tiles": ("sft_lora", TILES | CHECKPOINTS),
    "selective checkpoints, tiles": ("sft_lora", SELECTIVE),
    "checkpoints in host memory, tiles": ("sft_lora", TILES | CHECKPOINTS | {"activation_offload": True}),
    "selective checkpoints in host memory, tiles": ("sft_lora", SELECTIVE | {"activation_offload": True}),
    "fp32 weights": ("sft_full", {}),
    "bf16 weights": ("sft_full", {"weights": "bf16"}),
}


def peaks(job: Job, changes: dict[str, Any]) -> tuple[float, float]:
    """Returns the estimated and the measured bytes."""
    passes: dict[str, Any] = {"micro_batch_size": job.batch, "token_budget": job.batch * job.tokens}
    plan = replace(make_plan(job.inputs)[0], wide_head=False, **passes, **changes)
    parts = estimate(job.inputs, plan)
    expected = parts.working / ALLOCATOR_SLACK
    free_memory()
    before = torch.cuda.memory_allocated()
    step = our_trainer(job, plan)
    if job.inputs.config.lora.enabled:
        before = torch.cuda.memory_allocated()
        examples = [job.batch]
    else:
        expected += parts.weights + parts.gradients_and_optimizer
        examples = [job.batch, 2 * job.batch]  # The last pass finds the gradients and the optimizer's state there.
    torch.cuda.reset_peak_memory_stats()
    for count in examples:
        step(count)
    return expected, torch.cuda.max_memory_allocated() - before


def main(options: argparse.Namespace) -> None:
    print("| Saving | Estimate, MiB | Peak, MiB | Error |\n|---|---|---|---|", flush=True)
    for name, (recipe, changes) in CASES.items():
        batch = options.batch if recipe == "sft_lora" else 1
        job = Job(options.shape, "h100", options.tokens, batch, (f"recipe={recipe}", "train.compile=false"))
        expected, peak = peaks(job, changes)
        print(f"| {name} | {expected / MIB:,.0f} | {peak / MIB:,.0f} | {expected / peak - 1:+.0%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="narrow", help="one of random_model.py's")
    parser.add_argument("--tokens", type=int, default=128, help="in each example")
    parser.add_argument("--batch", type=int, default=128, help="examples in LoRA's pass")
    main(parser.parse_args())
