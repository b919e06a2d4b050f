"""ftlaunch beside its peers: the same model, rows in the same order, batch, LoRA settings, label masks and threads.

Runs are interleaved. Speed is real (not padding) tokens per second after the first step. The peers get the very tokens
and labels that ftlaunch prepared. No tool evaluates: plain transformers scores each result on rows that none has seen.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from typing import Any

import torch
from measuring import FTLAUNCH, GIB, ROOT, Measured, events, measure
from peers.environments import python_of
from peers.jobs import DTYPES, HERE, NO_TELEMETRY, PEERS, Job, Tuning
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ftlaunch.data.batches import rows_of_step
from ftlaunch.data.store import Example, Examples
from ftlaunch.inference.models import quiet_libraries
from ftlaunch.run.folder import RunFolder

BATCH = 8
COMPLETION_TOKENS = 64
GSM8K = ("gsm8k/train.jsonl", "data.prompt=question", "data.response=answer")
WORK = {
    "gsm8k": GSM8K,
    "dropout": (*GSM8K, "lora.dropout=0.05"),
    "qlora": (*GSM8K, "recipe=sft_qlora"),
    "full": (*GSM8K, "recipe=sft_full"),
    "dpo": (GSM8K[0], "recipe=dpo"),
    "banking77": ("banking77/train.csv", "data.prompt=text", "data.response=category"),
    "dialogsum": ("dialogsum/dev.jsonl", "data.prompt=Summarize: {dialogue}", "data.response=summary"),
    "grpo": (*GSM8K, "recipe=grpo", "grpo.rewards=[length]", f"grpo.max_completion_length={COMPLETION_TOKENS}"),
}
# The fastest found on a CPU with bf16, where it is not one example at a time. A GPU takes the whole batch.
CPU_TUNING = {
    "banking77": Tuning(micro_batch=4, padding_free=True),
    "grpo": Tuning(micro_batch=8),
}
# On a CPU, attention written out in matrix products beats SDPA, which is every tool's default.
EAGER = ("trl-eager", "llamafactory-eager", "axolotl-eager")
TOOLS = ("trl-defaults", *PEERS, *EAGER)
ONLY_BY = {"grpo": ("trl",), "dpo": ("trl", "llamafactory")}
COLUMNS = {
    "Tokens/s": 0,
    "s/step": 1,
    "To first step, s": 1,
    "Command, s": 0,
    "Process, GiB": 2,
    "Tree, GiB": 2,
    "GPU, GiB": 2,
    "Held-out loss": 3,
}


@dataclass(frozen=True)
class Result:
    measured: Measured
    times: list[float]
    """When the first step began, and when each ended."""
    tokens: list[int]
    gpu_gib: float
    model: Path


@dataclass
class Bench:
    work: str
    ours: RunFolder
    options: argparse.Namespace

    def rows(self, first: int, last: int) -> list[int]:
        config = self.ours.config()
        count = len(Examples(self.ours.data, "train"))
        return [row for step in range(first, last + 1) for row in rows_of_step(config, count, step)]

    def examples(self, first: int, last: int) -> list[Example]:
        train = Examples(self.ours.data, "train")
        return [train[row] for row in self.rows(first, last)]

    def run_ftlaunch(self) -> Result:
        (file, *settings) = WORK[self.work]
        options = self.options
        run = self.ours.path
        data = _as_pairs(options.data / file, run.parent) if self.work == "dpo" else options.data / file
        words = [f"data.path={data}", *settings, "data.eval_size=0", f"run.dir={run}"]
        words += [f"train.batch_size={BATCH}", f"train.max_steps={options.steps}"]
        words += [f"hardware.threads={options.threads}", "hardware.processes=1"]
        measured = measure([*FTLAUNCH, *words], run.with_suffix(".log"))
        steps = events(run, "step")
        times = [steps[0]["time"] - steps[0]["seconds"], *(step["time"] for step in steps)]
        gpu_gib = max(step["memory_gib"] for step in steps) * (self.ours.plan().device == "cuda")
        return Result(measured, times, [step["tokens"] for step in steps], gpu_gib, self.ours.model)

    def run_peer(self, tool: str, changes: dict[str, Any]) -> Result:
        peer = tool.partition("-")[0]
        job = self._job(tool, changes)
        timing = job.scratch / "timing.json"
        command = [python_of(peer), str(HERE / "timed.py"), str(timing), *PEERS[peer](job)]
        one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
        environment = os.environ | NO_TELEMETRY | one_gpu | {"OMP_NUM_THREADS": str(self.options.threads)}
        measured = measure(command, job.scratch / "log", env=environment, cwd=job.scratch)
        noted = json.loads(timing.read_text())
        tokens = [step["tokens"] for step in events(self.ours.path, "step")]
        if job.grpo:  # Its completions are its own.
            totals = [0, *json.loads((job.out / "tokens.json").read_text())]
            tokens = [totals[step + 1] - totals[step] for step in range(job.steps)]
        return Result(measured, noted["times"], tokens, noted["gpu_bytes"] / GIB, job.out)

    def _job(self, tool: str, changes: dict[str, Any]) -> Job:
        scratch = Path(tempfile.mkdtemp(dir=self.ours.path.parent))
        config = self.ours.config()
        plan = self.ours.plan()
        lines: list[dict[str, Any]]
        if self.work == "grpo":
            train = Examples(self.ours.data, "train")
            lines = [{"prompt": train.row(row).messages} for row in self.rows(1, self.options.steps)]
        elif self.work == "dpo":
            tokenizer = AutoTokenizer.from_pretrained(self.ours.tokenizer)
            lines = [_pair(each, tokenizer) for each in self.examples(1, self.options.steps)]
        else:
            lines = [_tokens(each.input_ids, each.labels) for each in self.examples(1, self.options.steps)]
        (scratch / "rows.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        tuning = CPU_TUNING.get(self.work, Tuning(micro_batch=1))
        if plan.device != "cpu":
            tuning = Tuning(micro_batch=config.batch_size)
        if "flash_attn" in self.ours.record().machine.kernels:
            tuning = replace(tuning, attention="flash_attention_2", padding_free=True)
        changes = {"attention": "eager"} | changes if tool.endswith("-eager") else changes
        model = config.model.name
        if tool.startswith("llamafactory") and plan.precision == "fp32":
            model = _fp32_copy(model, scratch / "model")
        return Job(
            model=model,
            data=scratch / "rows.jsonl",
            out=scratch / "out",
            scratch=scratch,
            steps=self.options.steps,
            batch=config.batch_size,
            lr=float(config.train.lr),
            on_cpu=plan.device == "cpu",
            tuning=None if tool == "trl-defaults" else replace(tuning, precision=plan.precision, **changes),
            grpo={"max_completion_length": COMPLETION_TOKENS} if self.work == "grpo" else {},
            has_adapter=config.lora.enabled,
            dropout=config.lora.dropout,
            in_4_bits=plan.quantization == "4bit",
            on_pairs=self.work == "dpo",
        )

    def figures(self, result: Result) -> list[float]:
        """In the order of `COLUMNS`; 0 where there is none."""
        measured = result.measured
        seconds = result.times[-1] - result.times[1]
        is_sft = self.work != "grpo"
        return [
            sum(result.tokens[1:]) / seconds,
            seconds / (self.options.steps - 1),
            (result.times[0] - measured.started) * is_sft,
            measured.seconds,
            measured.process_gib,
            measured.tree_gib,
            result.gpu_gib,
            self.held_out_loss(result.model) if is_sft else 0,
        ]

    @torch.no_grad()
    def held_out_loss(self, result: Path) -> float:
        """The mean over label tokens, on the batch that would have come next."""
        plan = self.ours.plan()
        after = self.options.steps + 1
        has_adapter = self.ours.config().lora.enabled
        folder = self.ours.record().model.folder if has_adapter else result
        model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        model = PeftModel.from_pretrained(model, result).merge_and_unload() if has_adapter else model
        model = model.to(plan.device)
        total = 0.0
        count = 0
        for example in self.examples(after, after):
            ids, labels = (torch.tensor([each], device=plan.device) for each in (example.input_ids, example.labels))
            learned = int((labels >= 0).sum())
            total = total + learned * model(input_ids=ids, labels=labels).loss.item()
            count = count + learned
        return total / count

    def limit(self) -> float:
        """Tokens per second if a step were only the frozen weights' matrix products, forward and backward."""
        plan = self.ours.plan()
        shape = self.ours.record().shape
        examples = self.examples(2, self.options.steps)
        dtype = getattr(torch, DTYPES[plan.precision])
        fastest = float("inf")
        left, right = (
            torch.randn(rows, shape.hidden, dtype=dtype, device=plan.device) for rows in (2048, shape.intermediate)
        )
        for _ in range(50):
            began = time.perf_counter()
            (left @ right.T)[0, 0].item()
            fastest = min(fastest, time.perf_counter() - began)
        rate = 2 * left.numel() * len(right) / fastest
        tokens = sum(len(each.input_ids) for each in examples)
        labels = sum(label >= 0 for each in examples for label in each.labels)
        return tokens * rate / (4 * (tokens * shape.linear_parameters + labels * shape.vocab_size * shape.hidden))


def _fp32_copy(name: str, folder: Path) -> str:
    """Saves the model in fp32. LLaMA-Factory computes in the stored type, which is very slow where a CPU lacks it."""
    AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).save_pretrained(folder)
    AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return str(folder)


def _as_pairs(gsm8k: Path, folder: Path) -> Path:
    """Each question with its own answer as the chosen one, and the next question's as the rejected one."""
    rows = [json.loads(line) for line in gsm8k.read_text().splitlines()]
    pairs = ({"prompt": a["question"], "chosen": a["answer"], "rejected": b["answer"]} for a, b in pairwise(rows))
    (file := folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs))
    return file


def _tokens(ids: list[int], labels: list[int], prefix: str = "") -> dict[str, Any]:
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": [1] * len(ids), f"{prefix}labels": labels}


def _pair(pair: Example, tokenizer: Any) -> dict[str, Any]:
    """As text for trl, which tokenizes pairs itself, and as tokens for LLaMA-Factory."""
    assert pair.rejected_ids and pair.rejected_labels
    start = next(place for place, label in enumerate(pair.labels) if label >= 0)
    parts = {"prompt": pair.input_ids[:start], "chosen": pair.input_ids[start:], "rejected": pair.rejected_ids[start:]}
    line = {name: tokenizer.decode(ids) for name, ids in parts.items()}
    return (
        line
        | _tokens(pair.input_ids, pair.labels, "chosen_")
        | _tokens(pair.rejected_ids, pair.rejected_labels, "rejected_")
    )


def cell(values: tuple[float, ...], digits: int) -> str:
    low, middle, high = (f"{pick(values):.{digits}f}" for pick in (min, statistics.median, max))
    return "" if not any(values) else middle if low == high else f"{middle} ({low}-{high})"


def main(folder: Path, options: argparse.Namespace) -> None:
    torch.set_num_threads(options.threads)
    quiet_libraries()
    print(f"| Work | Tool | {' | '.join(COLUMNS)} |\n" + "|---" * (len(COLUMNS) + 2) + "|", flush=True)
    for work in options.work:
        results = defaultdict(list)
        for number in range(options.runs):
            bench = Bench(work, RunFolder(folder / f"{work}-{number}"), options)
            runners = {"ftlaunch": bench.run_ftlaunch}
            for peer, changes in product(options.peers, options.tuning):
                if peer.startswith(ONLY_BY.get(work, "")):
                    runners[f"{peer} {changes or ''}".strip()] = partial(bench.run_peer, peer, changes)
            for tool, run in runners.items():
                results[tool].append(bench.figures(run()))
                print(work, tool, *(f"{figure:.4g}" for figure in results[tool][-1]), file=sys.stderr, flush=True)
            if work not in ("grpo", "dpo", "full"):
                results["the limit"].append([bench.limit()] + [0] * (len(COLUMNS) - 1))
        for tool, runs in results.items():
            print(
                f"| {work} | {tool} | {' | '.join(map(cell, zip(*runs, strict=True), COLUMNS.values()))} |", flush=True
            )


if __name__ == "__main__":
    usual = list(PEERS) if torch.cuda.is_available() else list(EAGER)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, default=ROOT.parent / "shared" / "data", help="holds gsm8k/, banking77/ and dialogsum/"
    )
    parser.add_argument("--work", nargs="+", choices=WORK, default=list(WORK))
    parser.add_argument("--peers", nargs="*", choices=TOOLS, default=usual)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--tuning", nargs="+", type=json.loads, default=[{}], help='to try, as in {"micro_batch": 2}')
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), parser.parse_args())
