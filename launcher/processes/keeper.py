"""A child that runs someone's command, and leaves none of its processes behind."""

import math
import os
import subprocess
from pathlib import Path

from ftlaunch.common.system import adopt_orphans, kill_descendants, on_stop_signals
from ftlaunch.processes.task import ChildTask

KEEP = ChildTask[[list[str], Path, dict[str, str]], int](
    "ftlaunch.processes.keeper:keep", "running the command", seconds=math.inf
)


def keep(command: list[str], folder: Path, environment: dict[str, str]) -> int:
    """Runs the command, which prints where this child does, and returns its exit status."""
    adopt_orphans()
    on_stop_signals(lambda *_: None)  # The supervisor decides what they mean. An ignored signal would be inherited.
    status = subprocess.call(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=1, stderr=1)
    kill_descendants(os.getpid())
    return status
