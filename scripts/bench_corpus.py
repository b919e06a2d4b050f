"""Measures how a worker's memory and a restart's time depend on the size of the corpus.

    python scripts/bench_corpus.py [TOKENS ...] [--folder DIR]

The corpus is Parquet files of random token ids, in rows of 50 to 350. A tiny model keeps loading out of the figures.
A billion tokens need 6 GB of disk. With `--folder`, the files and their tokens are kept for the next measurement.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
from measuring import FTLAUNCH, build_tiny_model, events

TOKENS_PER_FILE = 10_000_000
MEAN_LENGTH = 200
IDS = 256
STEPS = 300
REPEATS = 5


def write_corpus(folder: Path, tokens: int) -> None:
    folder.mkdir(exist_ok=True)
    for number in range(-(-tokens // TOKENS_PER_FILE)):
        file = folder / f"part-{number:05d}.parquet"
        if not file.exists():
            random = np.random.default_rng(number)
            lengths = random.integers(50, 351, min(tokens, TOKENS_PER_FILE) // MEAN_LENGTH)
            offsets = np.concatenate([[0], lengths.cumsum()]).astype(np.int32)
            rows = pyarrow.ListArray.from_arrays(offsets, random.integers(0, IDS, offsets[-1], dtype=np.int32))
            pyarrow.parquet.write_table(pyarrow.table({"input_ids": rows}), file, row_group_size=5000)


def peak_mib(pid: int) -> float:
    """The highest resident memory that a process has had, mapped files included."""
    with suppress(OSError, IndexError):
        return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return 0


class Trial:
    def __init__(self, run: Path, words: list[str]) -> None:
        self.run = run
        self._command = [*FTLAUNCH, *words, f"run.dir={run}"]
        self._log = run.with_suffix(".log")

    @contextmanager
    def launched(self, *more: str) -> Iterator[psutil.Popen]:
        with (
            self._log.open("w") as log,
            psutil.Popen([*self._command, *more], stdout=log, stderr=subprocess.STDOUT) as self._supervisor,
        ):
            try:
                yield self._supervisor
            finally:
                with suppress(psutil.NoSuchProcess):
                    self._supervisor.terminate()

    def wait_until(self, condition: Callable[[], object], pause: float = 0.05) -> None:
        while not condition():
            if self._supervisor.poll() is not None and not condition():
                raise RuntimeError(self._log.read_text()[-3000:])
            time.sleep(pause)

    def seconds_to_next_step(self, since: float) -> float:
        def steps() -> list[float]:
            began = [attempt["time"] for attempt in events(self.run, "attempt") if attempt["time"] > since]
            return [step["time"] for step in events(self.run, "step") if began and step["time"] > began[0]]

        self.wait_until(lambda: len(steps()) > 2)
        return steps()[0] - since

    def worker(self) -> int:
        return int(events(self.run, "attempt")[-1]["pids"][0])


def first_launch(trial: Trial) -> tuple[float, float, float]:
    """Trains to the end. Returns the seconds until training began, and the peaks of preparation and of the worker."""
    began = time.time()
    preparing = [0.0]
    training = [0.0]
    with trial.launched(f"train.max_steps={STEPS}") as supervisor:

        def has_begun() -> bool:
            preparing.append(max([preparing.pop(), *(peak_mib(each.pid) for each in supervisor.children(True))]))
            return bool(events(trial.run, "attempt"))

        def has_ended() -> bool:
            training.append(peak_mib(worker))
            return bool(supervisor.poll() == 0)

        trial.wait_until(has_begun, pause=0.5)
        worker = trial.worker()
        trial.wait_until(has_ended, pause=0.02)
    return events(trial.run, "attempt")[0]["time"] - began, max(preparing), max(training)


def restart(trial: Trial) -> tuple[float, float]:
    """Returns the seconds to the next step from a new launch, and from a worker's death."""
    began = time.time()
    with trial.launched("train.max_steps=100000", "checkpoint.every_steps=2"):
        after_launch = trial.seconds_to_next_step(began)
        killed = time.time()
        psutil.Process(trial.worker()).kill()
        return after_launch, trial.seconds_to_next_step(killed)


def print_restarts(trials: dict[int, Trial]) -> None:
    """The sizes take turns, so that a busy machine slows them alike."""
    rounds = [{tokens: restart(trial) for tokens, trial in trials.items()} for _ in range(REPEATS)]
    for tokens in trials:
        launches = spread([each[tokens][0] for each in rounds])
        deaths = spread([each[tokens][1] for each in rounds])
        print(f"{tokens:,} tokens: to the next step from a launch {launches}, and from a worker's death {deaths}")


def spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"


def main(folder: Path, sizes: list[int]) -> None:
    os.environ["FTLAUNCH_CACHE"] = str(folder / "cache")
    model = folder / "tiny" if (folder / "tiny").exists() else build_tiny_model(folder / "tiny")
    trials = {}
    for tokens in sizes:
        write_corpus(corpus := folder / f"corpus-{tokens}", tokens)
        shutil.rmtree(run := folder / f"run-{tokens}", ignore_errors=True)
        words = [f"model.name={model}", f"data.path={corpus}", "train.batch_size=16", "hardware.device=cpu"]
        trials[tokens] = Trial(run, words)
        seconds, preparing, training = first_launch(trials[tokens])
        figures = f"training began after {seconds:,.0f} s and at most {preparing:,.0f} MiB in one process"
        print(f"{tokens:,} tokens: {figures}; the worker took at most {training:,.0f} MiB", flush=True)
    print_restarts(trials)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokens", type=int, nargs="*", default=[10**7, 10**9])
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        chosen = (options.folder or Path(scratch)).absolute()
        chosen.mkdir(exist_ok=True)
        main(chosen, options.tokens)
