"""What checkpoints cost in full training, with and without room for a copy. Any arguments are settings."""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from bench_memory import COMMON
from measuring import FTLAUNCH, GIB, events

SETTINGS = ["recipe=sft_full", "train.batch_size=2", "checkpoint.keep=1", "checkpoint.every_steps=6"]
MIB = 2**20
Samples = list[tuple[float, int]]


def watched(run: Path, *words: str) -> Samples:
    """Runs ftlaunch, and reads its worker's resident memory every 5 ms."""
    samples = []
    earlier = len(events(run, "attempt"))
    with subprocess.Popen([*FTLAUNCH, *words, f"run.dir={run}"], stdout=subprocess.DEVNULL) as launch:
        while len(events(run, "attempt")) == earlier and launch.poll() is None:
            time.sleep(0.05)
        with suppress(psutil.Error, IndexError):
            worker = psutil.Process(events(run, "attempt")[earlier]["pids"][0])
            while True:
                samples.append((time.time(), worker.memory_info().rss))
                time.sleep(0.005)
    if launch.returncode:
        sys.exit(launch.returncode)
    return samples


def peak(samples: Samples, start: float, end: float) -> int:
    return max(size for when, size in samples if start <= when <= end)


def show_saves(run: Path, samples: Samples) -> None:
    steps = {event["step"]: event for event in events(run, "step")}
    (file,) = (run / "checkpoints").glob("step-*/rank-00000.safetensors")
    size = file.stat().st_size
    has_room = json.loads((run / "plan.json").read_text())["background_saves"]
    save = events(run, "checkpoint")[0]
    before = steps[save["step"]]
    after = steps[save["step"] + 1]
    resumed = after["time"] - after["seconds"]
    # The room for a copy is taken ahead of the save, from the end of the first step.
    added = peak(samples, before["time"], resumed) - (steps[1] if has_room else before)["memory_gib"] * GIB
    copying = f"{save['blocked_seconds']:.2f}" if has_room else ""
    cells = ["yes" if has_room else "no", f"{size / GIB:.2f}", f"{max(0, added) / MIB:.0f}"]
    cells += [f"{resumed - before['time']:.2f}", copying, f"{save['seconds']:.2f}"]
    print(f"| {' | '.join(cells)} |", flush=True)


def main(folder: Path, overrides: list[str]) -> None:
    rows = (json.dumps({"prompt": f"What follows {n}?", "completion": f"{n + 1} does."}) for n in range(32))
    (folder / "rows.jsonl").write_text("\n".join(rows))
    words = [*COMMON, *SETTINGS, f"data.path={folder / 'rows.jsonl'}", *overrides]
    print(
        "| Room for a copy | Checkpoint, GiB | Memory added, MiB | Training waits, s | The copy, s | Until whole, s |"
    )
    print("|---" * 6 + "|")
    roomy = folder / "roomy"
    tight = folder / "tight"
    show_saves(roomy, watched(roomy, *words, "train.max_steps=7"))
    estimate = json.loads((roomy / "plan.json").read_text())["memory"]["estimate_gib"]
    words.append(f"hardware.host_memory_gib={estimate * 1.15}")
    show_saves(tight, watched(tight, *words, "train.max_steps=7"))
    samples = watched(tight, *words, "train.max_steps=8")
    step = events(tight, "step")[-1]
    loaded = [size for when, size in samples if when <= step["time"] - step["seconds"]]
    print(f"\nResuming peaks {(max(loaded) - loaded[-1]) / MIB:.0f} MiB above what it then holds.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1:])
