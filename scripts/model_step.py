"""A modelled profile of one step, for ftlaunch and for tuned trl with Liger. No kernel runs, and nothing is timed.

The step is traced on a real model's shape without memory. Each launch is charged the greatest of its arithmetic, its
memory traffic and the host's time. It needs torch's CUDA build and a driver, which may be the simulator's.
"""

import argparse
import json
import os
import sys
from collections import Counter

from ftlaunch.common.system import WITHOUT_TRITON

os.environ |= WITHOUT_TRITON | {"USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}  # torch reads some when it is imported.

from modelling.steps import Job, Step, best_trl_step, in_own_process, our_step

from ftlaunch.hardware.catalog import CARDS

JOBS = {
    "lora": ("8b", ()),
    "uncompiled": ("8b", ("train.compile=false",)),
    "qlora": ("8b", ("recipe=sft_qlora",)),
    "full": ("8b", ("recipe=sft_full",)),
    "mixture": ("30b-a3b", ()),
}
COLUMNS = ("Job", "Tool", "Passes", "Tokens/s, modelled", "In large products and attention", "Launches", "Tensors, GiB")


def print_profile(step: Step) -> None:
    counts = Counter(launch.name for launch in step.launches)
    for field in ("kind", "name"):
        seconds = step.seconds_by(field)
        for name, own in seconds.most_common(20):
            print(f"  {1e3 * own:9.1f} ms {own / seconds.total():6.1%} {counts[name] or '':>6} {name}", file=sys.stderr)


def main(options: argparse.Namespace) -> None:
    if not options.json:
        print(f"| {' | '.join(COLUMNS)} |\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for name in options.jobs:
        shape, settings = JOBS[name]
        job = Job(options.shape or shape, options.card, options.tokens, options.batch, settings)
        for tool in options.tools:
            if (name, tool) == ("uncompiled", "trl"):  # That would be its row for LoRA again.
                continue
            step = in_own_process(our_step, job) if tool == "ftlaunch" else best_trl_step(job)
            figures = f"{step.tokens_per_second:,.0f} | {step.useful_share:.1%} | {len(step.launches):,}"
            line = {"job": name, "tool": tool, "tokens_per_second": step.tokens_per_second}
            row = f"| {name} | {tool} | {step.how} | {figures} | {step.peak_gib:.1f} |"
            print(json.dumps(line) if options.json else row, flush=True)
            if options.profile:
                print_profile(step)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--tools", nargs="+", choices=("ftlaunch", "trl"), default=["ftlaunch", "trl"])
    parser.add_argument("--card", choices=CARDS, default="h100", help="whose rates and memory to take")
    parser.add_argument("--shape", help="one of random_model.py's, in place of the job's own")
    parser.add_argument("--tokens", type=int, default=4096, help="in each example")
    parser.add_argument("--batch", type=int, default=4, help="examples in a step")
    parser.add_argument("--profile", action="store_true", help="also list the largest costs")
    parser.add_argument("--json", action="store_true", help="print a line of JSON for each row")
    main(parser.parse_args())
