"""Holds the memory estimates for experts, sharded QLoRA and images against the allocator's peak, on small models.

build/sim/bin/python -m tests.simulator 2x4090 python scripts/bench_large_models.py [NUMBER ...]

It also runs on two real GPUs. The estimate is for tensors alone, without the runtime and the allocator's slack.
"""

import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from bench_memory import write_rows
from measuring import FTLAUNCH, ROOT, events, measure

from ftlaunch.planning.memory import ALLOCATOR_SLACK, estimate
from ftlaunch.recipes.sft import SftRecipe
from ftlaunch.run.folder import RunFolder
from ftlaunch.training.recipe import Parts

MIB = 2**20
# The proportions of Qwen3-30B-A3B and of Llama 70B, with fewer layers.
MODELS = {
    "qwen3_moe": {"hidden_size": 512, "moe_intermediate_size": 192, "num_experts": 64, "num_experts_per_tok": 8}
    | {"num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 128, "num_hidden_layers": 8},
    "llama": {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 1}
    | {"num_hidden_layers": 12},
}
ONE = "hardware.processes=1"
SHARDED = "strategy=fsdp"
RECOMPUTE = "train.gradient_checkpointing=true"
KEEP = "train.gradient_checkpointing=false"
CASES = [
    ("qwen3_moe", [ONE, RECOMPUTE]),
    ("qwen3_moe", [ONE, KEEP]),
    ("qwen3_moe", [ONE, RECOMPUTE, "lora.experts=true"]),
    ("qwen3_moe", [SHARDED, RECOMPUTE]),
    ("llama", [SHARDED, RECOMPUTE]),
    ("llama", [SHARDED, RECOMPUTE, "hardware.offload=true"]),
]
COMMON = ["recipe=sft_qlora", "lora.r=4", "data.eval_size=0", "train.micro_batch_size=1", "train.max_steps=2"]


class Watched(SftRecipe):
    """Notes the fullest GPU's peak while loading, and from then on."""

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        self.loading = self.peak()
        return super().create_trainer(parts, arguments)

    def local_batch(self, step: int, rows: list[int]) -> Any:
        self.step_result.values["loading"] = self.loading
        return super().local_batch(step, rows)

    def peak(self) -> float:
        devices = {weight.device for weight in self.scorer.model.parameters() if weight.is_cuda}
        return max(self.context.all_gather(max(map(torch.cuda.max_memory_allocated, devices)))) / MIB


def build(folder: Path, kind: str) -> Path:
    if not folder.exists():
        call = f"tiny_model(Path(sys.argv[1]), {kind!r}, vocab_size=8192, **{MODELS[kind]!r})"
        script = f"import sys; from pathlib import Path; from tests.tiny import tiny_model; {call}"
        subprocess.run([sys.executable, "-c", script, folder], cwd=ROOT, check=True, capture_output=True)
    return folder


def main(folder: Path, numbers: list[int]) -> None:
    data = write_rows(folder / "rows.jsonl", 12, 12)
    print("| Model | Settings | Tokens | Estimate, MiB | Peak, MiB | Error | While loading, MiB |\n" + "|---" * 7 + "|")
    for number in numbers or range(len(CASES)):
        kind, settings = CASES[number]
        run = RunFolder(folder / f"run-{number}")
        words = [*COMMON, *settings, f"model.name={build(folder / kind, kind)}", f"data.path={data}"]
        words += [f"trainer={__file__}:Watched", "train.batch_size=4", f"run.dir={run.path}"]
        measure([*FTLAUNCH, *words], folder / "log")
        parts = estimate(run.record().planner_inputs(run.config()), run.plan())
        step = events(run.path, "step")[-1]
        expected = 1024 * replace(parts, runtime=0, working=parts.working / ALLOCATOR_SLACK).gib
        peak = 1024 * step["memory_gib"]
        name = " ".join(settings).removeprefix(f"{ONE} ")
        figures = f"{expected:.0f} | {peak:.0f} | {expected / peak - 1:+.0%} | {step['loading']:.0f}"
        print(f"| `{kind}` | `{name}` | {run.record().data.longest} | {figures} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), list(map(int, sys.argv[1:])))
