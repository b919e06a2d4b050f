"""Kills the worker or the supervisor of one run at seeded random moments, and compares it with an undisturbed run."""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
from measuring import FTLAUNCH, build_tiny_model

from ftlaunch.run.events import EventReader

SUPERVISOR_SHARE = 0.15
STEPS_PER_KILL = 12
Start = Callable[[list[str]], subprocess.Popen[bytes]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--model", help="default: a tiny one, built for the purpose")
    arguments = parser.parse_args()
    folder = arguments.folder or Path(tempfile.mkdtemp())
    model = arguments.model or build_tiny_model(folder / "tiny")
    kills, is_identical = compare(model, folder, arguments.kills, arguments.seed, launch)
    print(f"{kills} kills: {'bit-identical' if is_identical else 'DIFFERENT'}")
    return int(not is_identical or kills < arguments.kills)


def launch(words: list[str]) -> subprocess.Popen[bytes]:
    return subprocess.Popen([*FTLAUNCH, *words], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def compare(model: object, folder: Path, wanted: int, seed: int, start: Start) -> tuple[int, bool]:
    """Returns how many kills there were, and whether they changed nothing."""
    command = [
        *(f"model.name={model}", "hardware.device=cpu", "lora.dropout=0.1"),
        *(f"train.max_steps={STEPS_PER_KILL * wanted + 25}", "train.eval_every=5", "checkpoint.every_steps=2"),
        *("recovery.max_restarts=50", "train.batch_size=2", "data.eval_size=2"),
    ]
    start([*command, f"run.dir={folder / 'calm'}"]).communicate(timeout=3600)
    kills = disturb(partial(start, [*command, f"run.dir={folder / 'run'}"]), folder / "run", wanted, seed)
    calm, disturbed = ((folder / name / "model" / "adapter_model.safetensors").read_bytes() for name in ("calm", "run"))
    return kills, calm == disturbed


def disturb(start: Callable[[], subprocess.Popen[bytes]], run: Path, wanted: int, seed: int) -> int:
    """Each kill comes a random number of events into an attempt, and a random moment later: in a step or a save."""
    dice = random.Random(seed)
    reader = EventReader(run / "events.jsonl")
    kills = 0
    worker = None
    countdown = 0
    supervisor = start()
    while supervisor.poll() is None:
        for event in reader.read():
            countdown -= 1
            if event["event"] == "attempt":
                worker = event["pids"][0]
                countdown = dice.randrange(STEPS_PER_KILL)
        if worker and countdown <= 0 and kills < wanted:
            time.sleep(dice.uniform(0, 0.03))
            if dice.random() < SUPERVISOR_SHARE:
                supervisor.kill()
                supervisor.communicate()
                supervisor = start()
            else:
                with suppress(psutil.NoSuchProcess):
                    psutil.Process(worker).kill()
            worker = None
            kills = kills + 1
        time.sleep(0.002)
    return kills


if __name__ == "__main__":
    sys.exit(main())
