"""Times the way from a worker's death to the next finished step. A tiny model keeps loading out of the figure."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from measuring import FTLAUNCH, build_tiny_model, events

KILLS = 7


def wait_for_progress(run: Path, attempts: int, beyond: int) -> None:
    while (
        len(events(run, "attempt")) < attempts
        or events(run, "step")[-1:] == []
        or events(run, "step")[-1]["step"] < beyond
    ):
        time.sleep(0.02)


def main(folder: Path, overrides: list[str]) -> None:
    run = folder / "run"
    delays = []
    words = [f"model.name={build_tiny_model(folder / 'tiny')}", "train.max_steps=100000", "checkpoint.every_steps=2"]
    with subprocess.Popen(
        [*FTLAUNCH, *words, *overrides, f"run.dir={run}"], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as supervisor:
        wait_for_progress(run, 1, 3)
        for attempt in range(1, KILLS + 1):
            highest = events(run, "step")[-1]["step"]
            killed = time.time()
            psutil.Process(events(run, "attempt")[-1]["pids"][0]).kill()
            wait_for_progress(run, attempt + 1, highest + 3)
            restarted = events(run, "attempt")[-1]["time"]
            delays.append(next(step["time"] for step in events(run, "step") if step["time"] > restarted) - killed)
        supervisor.terminate()
    print(f"death to next step: median {statistics.median(delays):.2f} s ({min(delays):.2f} to {max(delays):.2f})")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
