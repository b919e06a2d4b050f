"""Measures the time and peak memory of preparing many short rows, and of a second launch on the same file.

python scripts/bench_data.py [ROWS ...] [--model NAME]
"""

import argparse
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from ftlaunch.config.schema import Config, DataConfig, ModelConfig

WORDS = "my card order parcel login invoice was has not never arrived charged twice today please help why when"
TEAMS = ["billing", "shipping", "account", "technical"]


def write_rows(path: Path, count: int) -> None:
    generator = random.Random(0)
    words = WORDS.split()
    with path.open("w", encoding="utf-8") as file:
        for number in range(count):
            prompt = f"Ticket {number}: {' '.join(generator.choices(words, k=10))}"
            file.write(json.dumps({"prompt": prompt, "completion": f"team: {generator.choice(TEAMS)}"}) + "\n")


def measure(path: str, model: str) -> None:
    """Runs in a process of its own, so that the peak memory is this preparation's alone, imports included."""
    from ftlaunch.data.prepare import prepare_data
    from ftlaunch.data.tokenizer import prepare_tokenizer
    from ftlaunch.model.describe import describe_model
    from ftlaunch.model.files import locate_model

    config = Config(model=ModelConfig(name=model), data=DataConfig(path=path))
    files = locate_model(config.model)
    shape = describe_model(config, files.folder)
    tokenizer, vocabulary, _ = prepare_tokenizer(config, files.tokenizer_folder, shape)
    start = time.perf_counter()
    before = sum(os.times()[:4])
    with ThreadPoolExecutor(1) as watcher:
        done = threading.Event()
        in_workers = watcher.submit(workers_peak, done)
        try:
            summary, _ = prepare_data(config, tokenizer, vocabulary, shape)
        finally:
            done.set()
    seconds = time.perf_counter() - start
    cpu = sum(os.times()[:4]) - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    gib = (peak + in_workers.result()) / 2**30
    print(json.dumps({"seconds": seconds, "cpu": cpu, "gib": gib, "tokens": summary.mean_length}))


def workers_peak(done: threading.Event) -> int:
    """The most memory that the forks hold and share with no one."""
    peak = 0
    while not done.wait(1):
        with suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_full_info().uss for each in psutil.Process().children()))
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--model", default=ModelConfig().name)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure, arguments.model)
        return

    print("| Rows | Tokens per row | First launch | Rows a second | CPU time | Peak memory | Second launch |")
    print("|---" * 7 + "|")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.jsonl"
            write_rows(path, count)
            command = [sys.executable, __file__, "--measure", str(path), "--model", arguments.model]
            environment = os.environ | {"FTLAUNCH_CACHE": folder}
            first, second = (json.loads(subprocess.check_output(command, env=environment)) for _ in range(2))
        cells = [
            f"{count:,}",
            f"{first['tokens']:.0f}",
            f"{first['seconds']:.1f} s",
            f"{count / first['seconds']:,.0f}",
        ]
        cells += [f"{first['cpu']:.1f} s", f"{first['gib']:.2f} GiB"]
        print(f"| {' | '.join(cells)} | {second['seconds']:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
