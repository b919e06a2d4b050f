"""Measures a rank's peak of activations for each `parallel.context`, beside the estimate, on GPUs or the simulator.

Each rank is a process with the plan's kernels, and makes one pass of LoRA over the same packed examples.
"""

import argparse
import tempfile
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.distributed as dist
from modelling.steps import Job, our_trainer

from ftlaunch.planning.memory import ALLOCATOR_SLACK, estimate
from ftlaunch.planning.plan import Plan
from ftlaunch.planning.planner import make_plan

MIB = 2**20


def measure(job: Job, plan: Plan, rank: int, folder: Path) -> None:
    """Writes the largest peak of any rank into the folder."""
    torch.cuda.set_device(rank)
    torch.set_num_threads(1)
    dist.init_process_group("nccl", (folder / "store").as_uri(), rank=rank, world_size=plan.context_parallel)
    step = our_trainer(job, plan, dist.group.WORLD if plan.context_parallel > 1 else None)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    step(job.batch)
    peak = torch.tensor(torch.cuda.max_memory_allocated() - before, device="cuda")
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    if rank == 0:
        (folder / "peak").write_text(str(peak.item()))


def peak_of(job: Job, plan: Plan) -> int:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        process = get_context("fork").Process
        ranks = [process(target=measure, args=(job, plan, rank, folder)) for rank in range(plan.context_parallel)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join()
        return int((folder / "peak").read_text())


def main(options: argparse.Namespace) -> None:
    job = Job(options.shape, "a100-80gb", options.tokens, options.batch, ("train.compile=false",))
    one_pass = {"micro_batch_size": job.batch, "token_budget": job.batch * job.tokens}
    alone = replace(make_plan(job.inputs)[0], wide_head=False, **one_pass)  # type: ignore[arg-type]
    print("| `parallel.context` | Estimate, MiB | Peak, MiB | Share of the first |\n|---|---|---|---|", flush=True)
    first = 0
    for context in options.contexts:
        plan = replace(alone, processes=context, context_parallel=context)
        expected = estimate(job.inputs, plan).working / ALLOCATOR_SLACK
        peak = peak_of(job, plan)
        first = first or peak
        print(f"| {context} | {expected / MIB:,.0f} | {peak / MIB:,.0f} | {peak / first:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="narrow", help="one of random_model.py's")
    parser.add_argument("--tokens", type=int, default=256, help="in each example")
    parser.add_argument("--batch", type=int, default=32, help="examples in the pass")
    parser.add_argument("--contexts", type=int, nargs="+", default=[1, 2, 4], help="each needs so many GPUs")
    main(parser.parse_args())
