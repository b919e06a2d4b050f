"""All that a short while on a real GPU should tell, the most telling first. It needs no network.

Models have real shapes and random weights. Each result is written as it comes, and parts that find no time left say so.
"""

import argparse
import importlib.util
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
from bench import COMPLETION_TOKENS, Bench, Result
from measuring import FTLAUNCH, ROOT, events, measure
from safetensors.torch import load_file

from ftlaunch.hardware.catalog import CARDS, card_of
from ftlaunch.hardware.nvml import read_driver
from ftlaunch.planning.speed import step_seconds
from ftlaunch.run.folder import RunFolder

STEPS = 14
WARM_STEPS = 2
GRPO_STEPS = 5
TIMED_GRPO_STEPS = 3
BATCH = 32
LONGEST_PART_SECONDS = 240
MODELLED_BATCH = 4
MODELLED_STEPS = 8
PUBLISHED_TOKENS_PER_SECOND = 12_473
"""NeMo AutoModel's, for LoRA on Llama 3 8B with 4,096 tokens on one H100."""
MEMORY_CASES = [
    ("small", ()),
    ("small", ("recipe=sft_full",)),
    ("small", ("recipe=sft_qlora",)),
    ("small", ("recipe=dpo",)),
    ("large", ()),
    ("large", ("recipe=sft_qlora", "train.gradient_checkpointing=true")),
]


@dataclass(frozen=True)
class Trained:
    run: RunFolder
    device_gib: float
    """By how much the GPU's free memory fell, as the driver sees it: with the context and the allocator's spare."""

    @property
    def tokens_per_second(self) -> float:
        steps = events(self.run.path, "step")
        seconds = steps[-1]["time"] - steps[WARM_STEPS - 1]["time"]
        return float(sum(step["tokens"] for step in steps[WARM_STEPS:]) / seconds)


@dataclass
class Report:
    scratch: Path
    shapes: dict[str, str]
    gpu: str
    long_tokens: int
    """Of a long example."""
    _runs: dict[tuple[str, ...], Trained] = field(default_factory=dict)

    def words(self, size: str, *settings: str) -> list[str]:
        model = self.scratch / self.shapes[size]
        data = self.scratch / "rows.jsonl"
        if not model.exists():
            measure([sys.executable, str(ROOT / "scripts/random_model.py"), model.name, str(model)], self.log)
        if not data.exists():
            write_rows(data)
        words = [f"model.name={model}", f"data.path={data}", "data.eval_size=0", "hardware.processes=1"]
        return [*FTLAUNCH, *words, f"train.batch_size={BATCH}", f"train.max_steps={STEPS}", *settings]

    @property
    def log(self) -> Path:
        return self.scratch / "log"

    def trained(self, size: str, *settings: str) -> Trained:
        if (key := (size, *settings)) not in self._runs:
            run = Path(tempfile.mkdtemp(dir=self.scratch))
            words = self.words(size, *settings)
            with lowest_free_memory(self.gpu) as free:
                measure([*words, f"run.dir={run}"], self.log)
            self._runs[key] = Trained(RunFolder(run), free[0] - min(free))
        return self._runs[key]

    def kill(self) -> Iterator[str]:
        calm = self.trained("small").run
        run = self.scratch / "killed"
        words = [*self.words("small", "checkpoint.every_steps=3"), f"run.dir={run}"]
        with self.log.open("w") as log, subprocess.Popen(words, stdout=log, stderr=log) as process:
            while process.poll() is None and len(events(run, "step")) < 5:
                time.sleep(0.005)
            if process.poll() is None:
                os.kill(events(run, "attempt")[-1]["pids"][0], signal.SIGKILL)
        if process.returncode or len(attempts := events(run, "attempt")) != 2:
            raise RuntimeError(f"the run was not killed, or did not go on:\n{self.log.read_text()}")
        ours, theirs = (load_file(each / "model/adapter_model.safetensors") for each in (run, calm.path))
        differences = [float((ours[name] - theirs[name]).abs().max()) for name in ours]
        is_same = all(torch.equal(ours[name], theirs[name]) for name in ours)
        verdict = "bit-identical weights" if is_same else f"OTHER WEIGHTS, by up to {max(differences):.2g}"
        plan = calm.plan()
        how = f"{plan.precision}, determinism {'on' if plan.deterministic else 'OFF'}"
        yield f"LoRA on {self.shapes['small']} ({how}), resumed from step {attempts[1]['from_step']}: {verdict}."

    def tests(self) -> Iterator[str]:
        workers = min(8, psutil.cpu_count(logical=False) or 1)
        parallel = ["-n", str(workers)] if importlib.util.find_spec("xdist") else []
        command = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short", "-rf", "-p", "no:warnings"]
        folders = ["tests/gpu", "tests/hardware/test_doctor.py", "tests/training/test_determinism.py"]
        with subprocess.Popen([*command, *parallel, *folders], cwd=ROOT, stdout=subprocess.PIPE, text=True) as tests:
            yield from (f"    {line.rstrip()}" for line in tests.stdout or ())
        if tests.returncode:
            raise RuntimeError("some tests failed")

    def memory(self) -> Iterator[str]:
        yield "| Model | Settings | Estimate, GiB | Tensors' peak, GiB | Whole peak, GiB |\n" + "|---" * 5 + "|"
        for size, settings in MEMORY_CASES:
            name = f"| {self.shapes[size]} | {' '.join(settings) or 'LoRA'} |"
            try:
                trained = self.trained(size, *settings, *(["train.max_steps=3"] if settings else []))
            except RuntimeError as problem:
                yield f"{name} failed: {' '.join(str(problem).partition('error: ')[2].split())[:200]} | | |"
                continue
            peak = max(step["memory_gib"] for step in events(trained.run.path, "step"))
            whole = f"{trained.device_gib:.2f}" if trained.device_gib else "not reported"
            yield f"{name} {trained.run.plan().memory.estimate_gib:.2f} | {peak:.2f} | {whole} |"

    def determinism(self) -> Iterator[str]:
        on, off = (self.trained("small", *each).tokens_per_second for each in ([], ["train.deterministic=false"]))
        yield f"LoRA on {self.shapes['small']}: {on:,.0f} tokens/s with it, {off:,.0f} without: {on / off - 1:+.0%}."

    def skewed_lengths(self) -> Iterator[str]:
        lengths = [self.long_tokens if row % BATCH == 0 else 100 for row in range(STEPS * BATCH)]
        data = f"data.path={write_answers(self.scratch / 'skewed.jsonl', lengths)}"
        on = self.trained("small", data).tokens_per_second
        off = self.trained("small", data, "train.deterministic=false").tokens_per_second
        yield (
            f"One example of {self.long_tokens:,} tokens among {BATCH - 1} of 100: {on:,.0f} tokens/s with "
            f"determinism, {off:,.0f} without: {on / off - 1:+.0%}."
        )

    def modelled(self) -> Iterator[str]:
        """Measures the job of `model_step.py`'s first row, and prints each figure beside the modelled one."""
        data = write_answers(self.scratch / "long.jsonl", [self.long_tokens] * (MODELLED_BATCH * MODELLED_STEPS))
        sizes = f"train.batch_size={MODELLED_BATCH}", f"train.max_steps={MODELLED_STEPS}"
        ours = self.trained("large", f"data.path={data}", *sizes, "train.compile=true")
        machine = ours.run.record().machine
        card = next((name for name, each in CARDS.items() if each is card_of(machine.gpus[0])), "h100")
        has_liger = "liger_kernel" in machine.kernels
        modelled = self._modelled_speeds(card, ["ftlaunch", "trl"] if has_liger else ["ftlaunch"])
        yield f"LoRA on {self.shapes['large']}, {self.long_tokens:,} tokens in each example, in tokens a second."
        yield f"The best published figure for an H100 is {PUBLISHED_TOKENS_PER_SECOND:,}.\n"
        yield f"| Tool | Measured | Modelled on `{card}` |\n|---|---|---|"
        yield f"| ftlaunch | {ours.tokens_per_second:,.0f} | {modelled['ftlaunch']:,.0f} |"
        if has_liger:
            bench = Bench("gsm8k", ours.run, argparse.Namespace(steps=MODELLED_STEPS, threads=ours.run.plan().threads))
            peer = bench.run_peer("trl", {"liger": True, "micro_batch": ours.run.plan().micro_batch_size})
            yield f"| tuned trl with Liger | {peer_speed(peer):,.0f} | {modelled['trl']:,.0f} |"
        yield from (f"\n{event['message']}" for event in events(ours.run.path, "note") if event.get("code") == "kernel")

    def _modelled_speeds(self, card: str, tools: list[str]) -> dict[str, float]:
        command = [sys.executable, str(ROOT / "scripts/model_step.py"), "--json", "--jobs=lora", f"--card={card}"]
        command += [f"--shape={self.shapes['large']}", f"--tokens={self.long_tokens}", f"--batch={MODELLED_BATCH}"]
        with_triton = {name: value for name, value in os.environ.items() if name != "SIMULATOR_WITHOUT_TRITON"}
        done = subprocess.run([*command, "--tools", *tools], env=with_triton, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"the step could not be modelled:\n{done.stderr}")
        return {line["tool"]: line["tokens_per_second"] for line in map(json.loads, done.stdout.splitlines())}

    def compiling(self) -> Iterator[str]:
        plain = self.trained("small")
        compiled = self.trained("small", "train.compile=true")
        notes = [event["message"] for event in events(compiled.run.path, "note") if event.get("code") == "kernel"]
        gain = compiled.tokens_per_second / plain.tokens_per_second - 1
        yield f"LoRA on {self.shapes['small']}: {gain:+.0%} with torch.compile. {'; '.join(notes)}"

    def speed(self, size: str) -> Iterator[str]:
        ours = self.trained(size)
        inputs = ours.run.record().planner_inputs(ours.run.config())
        planned = BATCH * inputs.sizes.typical / step_seconds(inputs, ours.run.plan())
        has_liger = "liger_kernel" in ours.run.record().machine.kernels
        bench = Bench("gsm8k", ours.run, argparse.Namespace(steps=STEPS, threads=ours.run.plan().threads))
        peer = bench.run_peer("trl", {"liger": has_liger})
        theirs = peer_speed(peer)
        peak = max(step["memory_gib"] for step in events(ours.run.path, "step"))
        yield (
            f"ftlaunch {ours.tokens_per_second:,.0f} tokens/s in {peak:.2f} GiB; tuned trl "
            f"{'with' if has_liger else 'without'} Liger {theirs:,.0f} tokens/s in {peer.gpu_gib:.2f} GiB: "
            f"{ours.tokens_per_second / theirs:.2f}x, where the target is 1.5x with Liger. One run each. "
            f"The plan estimated {planned:,.0f} tokens/s."
        )

    def grpo(self) -> Iterator[str]:
        settings = ("recipe=grpo", "grpo.rewards=[length]", f"grpo.max_completion_length={COMPLETION_TOKENS}")
        ours = self.trained("small", *settings, "data.response=chosen", f"train.max_steps={GRPO_STEPS}")
        bench = Bench("grpo", ours.run, argparse.Namespace(steps=GRPO_STEPS, threads=ours.run.plan().threads))
        theirs = bench.run_peer("trl", {}).times
        ends = [step["time"] for step in events(ours.run.path, "step")]
        own, peer = ((times[-1] - times[-1 - TIMED_GRPO_STEPS]) / TIMED_GRPO_STEPS for times in (ends, theirs))
        notes = [event["message"] for event in events(ours.run.path, "note") if event.get("code") == "kernel"]
        yield (
            f"A step of {BATCH} completions of up to {COMPLETION_TOKENS} tokens takes {own:.2f} s, and {peer:.2f} s in "
            f"trl without vLLM: {peer / own:.2f}x, where the target is 3x. One run each. {'; '.join(notes)}"
        )


def peer_speed(peer: Result) -> float:
    return sum(peer.tokens[WARM_STEPS:]) / (peer.times[-1] - peer.times[WARM_STEPS])


def write_answers(path: Path, lengths: list[int]) -> Path:
    """Writes examples of about these lengths, nearly all of which is their answer."""
    dice = random.Random(0)
    answers = (" ".join(f"w{dice.randrange(2000)}" for _ in range(length - 4)) for length in lengths)
    path.write_text("".join(json.dumps({"prompt": f"w{n}", "response": each}) + "\n" for n, each in enumerate(answers)))
    return path


def write_rows(path: Path) -> None:
    """Uneven lengths like GSM8K's: about 60 tokens of question and 100 of answer."""
    dice = random.Random(0)

    def text(usual: int) -> str:
        return " ".join(f"w{dice.randrange(2000)}" for _ in range(round(usual * dice.lognormvariate(0, 0.35))))

    rows = ({"prompt": text(60), "chosen": text(100), "rejected": text(100)} for _ in range(STEPS * BATCH))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@contextmanager
def lowest_free_memory(gpu: str) -> Iterator[list[float]]:
    """A list that fills with readings of the GPU's free GiB."""

    def read() -> float:
        return next((card.gpu.free_gib for card in read_driver().cards if card.gpu.id == gpu), 0.0)

    def watch() -> None:
        while not done.wait(0.2):
            readings.append(read())

    readings = [read()]
    done = threading.Event()
    threading.Thread(target=watch, daemon=True).start()
    try:
        yield readings
    finally:
        done.set()


class OutOfTime(BaseException):
    pass


def end_the_part(*_: Any) -> None:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            child.kill()
    raise OutOfTime


def main(options: argparse.Namespace, scratch: Path) -> int:
    deadline = time.monotonic() + options.seconds
    failed = []
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text("")

    def write(text: str) -> None:
        print(text, flush=True)
        with options.out.open("a") as file:
            file.write(text + "\n")

    os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(scratch / "hf"), "FTLAUNCH_CACHE": str(scratch / "cache")}
    os.environ["USE_HUB_KERNELS"] = "0"  # On a GPU, trl's model would fetch some from the hub.
    machine = json.loads(subprocess.run([*FTLAUNCH, "doctor", "--json"], stdout=subprocess.PIPE).stdout)
    write("# GPU report\n")
    for finding in machine["findings"]:
        write(f"- {finding['level']}: {finding['message']}")
    if not (machine["ok"] and machine["gpus"]):
        write("\nThis machine has no GPU that works, so there is nothing to report.")
        return 2
    gpu = machine["gpus"][0]
    is_simulated = machine["gpus"][0]["name"].startswith("Simulated")
    write(f"\n{len(machine['gpus'])} x {gpu['name']}, driver {machine['driver']}, torch {machine['torch']['version']}.")
    if is_simulated:
        write("**A rehearsal on the simulator, with a tiny model. No figure here says anything about a GPU.**")
        os.environ["SIMULATOR_WITHOUT_TRITON"] = "1"
    shapes = {"small": "tiny", "large": "tiny"} if is_simulated else {"small": "1b", "large": "8b"}
    report = Report(scratch, shapes, gpu["id"], long_tokens=256 if is_simulated else 4096)
    everywhere = dict(os.environ)
    parts: dict[str, Callable[[], Iterator[str]]] = {
        "A kill": report.kill,
        "The GPU tests": report.tests,
        f"Speed on {shapes['small']}": partial(report.speed, "small"),
        "Measured beside modelled": report.modelled,
        f"GRPO on {shapes['small']}": report.grpo,
        "The cost of determinism": report.determinism,
        "Skewed lengths": report.skewed_lengths,
        f"Speed on the larger shape, {shapes['large']}": partial(report.speed, "large"),
        "The memory estimate": report.memory,
        "What compiling gains": report.compiling,
    }
    signal.signal(signal.SIGALRM, end_the_part)
    for title, part in parts.items():
        write(f"\n## {title}\n")
        began = time.monotonic()
        os.environ.clear()
        os.environ |= everywhere | ({} if part == report.tests else {"CUDA_VISIBLE_DEVICES": gpu["id"]})
        try:
            if (seconds := min(LONGEST_PART_SECONDS, int(deadline - began))) < 1:
                raise OutOfTime
            signal.alarm(seconds)
            for text in part():
                write(text)
        except (OutOfTime, Exception) as problem:
            write(f"\nFAILED: {str(problem)[-2000:] or 'out of time'}")
            failed.append(title)
        signal.alarm(0)
        write(f"\n({time.monotonic() - began:.0f} s)")
    return 1 if failed else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-report.md")
    parser.add_argument("--seconds", type=int, default=510, help="when to give up on what is left")
    with tempfile.TemporaryDirectory() as folder:
        sys.exit(main(parser.parse_args(), Path(folder)))
