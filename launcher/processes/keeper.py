"""A child that runs someone's command, writes its output to the log, and leaves none of its processes behind."""

import io
import math
import os
import subprocess
import sys
import threading
from collections import deque
from contextlib import suppress
from pathlib import Path

from ftlaunch.common.system import adopt_orphans, kill_descendants, on_stop_signals
from ftlaunch.processes.task import ChildTask

LAST_LINES, LONGEST_LINE = 2000, 2**16
KEEP = ChildTask[[list[str], Path, dict[str, str]], tuple[int, list[str]]](
    "ftlaunch.processes.keeper:keep", "running the command", seconds=math.inf
)


def keep(command: list[str], folder: Path, environment: dict[str, str]) -> tuple[int, list[str]]:
    """Returns the command's exit status and its last lines, which a full disk may have kept from the log."""
    adopt_orphans()
    on_stop_signals(lambda *_: None)  # The supervisor decides what they mean. An ignored signal would be inherited.
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, cwd=folder, env=environment, **streams)  # type: ignore[call-overload]
    lines: deque[str] = deque(maxlen=LAST_LINES)

    def copy() -> None:
        output = io.TextIOWrapper(process.stdout, errors="replace", newline="")
        while line := output.readline(LONGEST_LINE):
            lines.append(line)
            with suppress(OSError):
                sys.stdout.write(line)
                sys.stdout.flush()

    sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
    copying = threading.Thread(target=copy, daemon=True)
    copying.start()
    status = process.wait()
    kill_descendants(os.getpid())
    copying.join(10)
    return status, list(lines)
