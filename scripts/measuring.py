"""What the benchmarks share: running a command while watching its memory, and tiny models."""

import json
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import psutil

ROOT = Path(__file__).parent.parent
FTLAUNCH = [sys.executable, "-m", "ftlaunch"]
GIB = 2**30


@dataclass(frozen=True)
class Measured:
    started: float
    seconds: float
    process_gib: float
    """The highest resident memory of any one process."""
    tree_gib: float
    """The highest proportional memory of all processes together, so shared pages count once."""
    output: str


def measure(command: list[str], log: Path, **options: Any) -> Measured:
    started = time.time()
    one = 0
    tree = 0
    looks = count()
    with log.open("w") as file, psutil.Popen(command, stdout=file, stderr=subprocess.STDOUT, **options) as root:
        while root.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):
                processes = [root, *root.children(recursive=True)]
                if next(looks) % 4 == 0:  # This walks every page, which slows the process down.
                    tree = max(tree, sum(each.memory_full_info().pss for each in processes))
                for each in processes:
                    status = Path(f"/proc/{each.pid}/status").read_text()
                    one = max(one, int(status.split("VmHWM:")[1].split()[0]) * 1024)
            with suppress(psutil.TimeoutExpired):
                root.wait(0.5)
    if root.returncode:
        raise RuntimeError(f"{command} failed:\n{log.read_text()[-3000:]}")
    return Measured(started, time.time() - started, one / GIB, tree / GIB, log.read_text())


def events(run: Path, kind: str) -> list[dict[str, Any]]:
    file = run / "events.jsonl"
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [event for event in map(json.loads, lines) if event["event"] == kind]


def build_tiny_model(folder: Path) -> Path:
    script = "import pathlib, sys; from tests.tiny import tiny_model; tiny_model(pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", script, folder], cwd=ROOT, check=True, capture_output=True)
    return folder
