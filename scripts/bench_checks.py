"""What the checks for a sound result, and `ftlaunch run`, cost a healthy run.

Two whole runs differ by more than that on a shared machine. So a recipe's run times its checks from inside, and a
script's cost is taken apart: what is added once, what to each step of a tiny model, and the checkpoints of a real one.
"""

import argparse
import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from ftlaunch.guards import losses, replays, stragglers
from ftlaunch.guards.checksums import WeightCheck
from ftlaunch.recipes.sft import SftRecipe
from ftlaunch.run.folder import RunFolder
from ftlaunch.training import step_runner

CHECKS = (
    (replays.Replays, "before_update"),
    (WeightCheck, "check_weights"),
    (losses.LossWatch, "after_step"),
    (stragglers.StragglerWatch, "after_step"),
    (step_runner, "random_state"),
)


class TimedRecipe(SftRecipe):
    """Reports the seconds spent in the checks so far. One that runs inside another counts twice."""

    def create_trainer(self, parts: Any, arguments: dict[str, Any]) -> Any:
        self._seconds = 0.0
        for owner, name in CHECKS:
            setattr(owner, name, self._timed(getattr(owner, name)))
        return super().create_trainer(parts, arguments)

    def _timed(self, function: Any) -> Any:
        @functools.wraps(function)
        def timed(*arguments: Any) -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            self._seconds += time.perf_counter() - began
            return result

        return timed

    def local_batch(self, step: int, rows: list[int]) -> Any:
        self.step_result.values["check_seconds"] = self._seconds
        return super().local_batch(step, rows)


def seconds_of(*command: object) -> float:
    began = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    return time.perf_counter() - began


def recipe(folder: Path, words: list[str]) -> None:
    run = RunFolder(folder / "recipe")
    seconds_of(sys.executable, "-m", "ftlaunch", f"trainer={__file__}:TimedRecipe", f"run.dir={run.path}", *words)
    steps = run.events("step")
    spent = steps[-1]["check_seconds"]
    elapsed = steps[-1]["time"] - steps[0]["time"]
    print(f"{len(steps)} steps in {elapsed:.0f} s, of which checks {spent:.1f} s: {spent / elapsed:.2%}")
    print("warnings:", [event["code"] for event in run.events("warning")], "held out:", run.events("eval")[-1]["loss"])


def script(folder: Path) -> None:
    from gauntlet import write_rows
    from measuring import build_tiny_model
    from peers.jobs import Job, Tuning, trl

    def timed(model: object, steps: int, supervised: bool) -> tuple[float, RunFolder]:
        out = Path(tempfile.mkdtemp(dir=folder))
        job = Job(
            model=str(model), data=rows, out=out, scratch=folder, steps=steps, batch=8, lr=1e-4, on_cpu=True,
            tuning=Tuning(micro_batch=8), tokenized=False,
        )  # fmt: skip
        lead = [sys.executable, "-m", "ftlaunch", "run", f"run.dir={out / 'run'}", "--"] * supervised
        return seconds_of(*lead, sys.executable, *trl(job)), RunFolder(out / "run")

    rows = write_rows(folder / "rows.jsonl")
    tiny = build_tiny_model(folder / "tiny")
    once = statistics.median(timed(tiny, 1, True)[0] - timed(tiny, 1, False)[0] for _ in range(3))
    each = (timed(tiny, 500, True)[0] - timed(tiny, 500, False)[0] - once) / 500
    run = timed("HuggingFaceTB/SmolLM2-135M-Instruct", 40, True)[1]
    step, save = (statistics.median(event["seconds"] for event in run.events(kind)) for kind in ("step", "checkpoint"))
    print(f"added once: {once:.1f} s; to each step: {each * 1000:.1f} ms")
    print(f"SmolLM2-135M: a step takes {step:.2f} s, and a checkpoint {save:.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["recipe", "script"])
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="the recipe's job")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if chosen.what == "recipe":
            recipe(Path(scratch), chosen.overrides)
        else:
            script(Path(scratch))
