"""Starts functions in child processes, so that the supervisor itself never imports torch or touches a device."""

import io
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Self, TypeVar, cast

from ftlaunch.common.serialization import to_json
from ftlaunch.common.system import CAN_FORK, WITHOUT_TRITON, detached, has_nvidia_driver
from ftlaunch.common.terminal import duration, err, say
from ftlaunch.processes.child import REMINDER_SECONDS, Child
from ftlaunch.processes.output import Output
from ftlaunch.processes.task import Call

R = TypeVar("R")
IMPORT_SECONDS = 300
DEFAULT_ENVIRONMENT = {
    "PYTHONHASHSEED": "0",  # A reward that walks a set must do so in the same order after a resume.
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Lets imports ask about CUDA without initializing it.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # OpenMP's threads otherwise spin for so long that one busy neighbour slows CPU training tenfold.
    "GOMP_SPINCOUNT": "2000",
    **WITHOUT_TRITON,
}
# For tensors on the heap: huge pages are faster, and glibc's cache of small blocks keeps freed tensors from merging.
CPU_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


@dataclass(frozen=True)
class _Started:
    pid: int
    exit_status: Callable[[], int | None]
    open_pipe: Callable[[], IO[bytes]]


class Children:
    """Forks children from a standby that has imported `preload`; where that is unsafe, starts them afresh."""

    def __init__(
        self, preload: Sequence[str] = (), folder: Path | None = None, environment: dict[str, str] | None = None
    ) -> None:
        """`preload` has modules, or users' `file.py:name`. `scratch` goes into `folder`. All get `environment`."""
        self.scratch = Path(tempfile.mkdtemp(prefix="ftlaunch-", dir=folder))
        self._environment = environment or {}
        self._preload = preload
        self._children: list[Child[Any]] = []
        self._standby = _Standby(preload, self.scratch, self._environment) if CAN_FORK and preload else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.kill()
        if self._standby:
            self._standby.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def start(
        self,
        call: Call[R],
        *,
        environment: dict[str, str] | None = None,
        log: Path | None = None,
        on_line: Callable[[str], None] | None = None,
    ) -> Child[R]:
        """Starts a child. Its output goes to `log`, and line by line to `on_line`, which runs in another thread."""
        stem = self.scratch / f"child-{len(self._children)}"
        log = log or stem.with_suffix(".log")
        outcome = stem.with_suffix(".json")
        environment = self._environment | (environment or {})
        request = [call.task.function, call.arguments, environment, outcome]
        started = self._fork(call, request, stem.with_suffix(".pipe")) or _start_afresh(request, environment)
        child = Child(call, started.pid, started.exit_status, Output(started.open_pipe, log, on_line), log, outcome)
        self._children.append(child)
        return child

    def _fork(self, call: Call[R], request: list[Any], pipe: Path) -> _Started | None:
        """Has the standby fork a child that prints to a named pipe. Returns None where there is no usable standby."""
        if not self._standby:
            return None
        if self._standby.was_killed():
            self._standby = _Standby(self._preload, self.scratch, self._environment)
        standby = self._standby
        os.mkfifo(pipe)
        patience = min(IMPORT_SECONDS, call.task.seconds, call.task.idle_seconds)
        pid = standby.fork(to_json([pipe, *request]).encode() + b"\n", patience)
        if not pid:
            standby.close()
            self._standby = None
            return None
        return _Started(pid, partial(standby.poll, pid), partial(_open_pipe, pipe))

    def run(self, call: Call[R]) -> R:
        return self.start(call).result()


def _python(module: str, *arguments: str, environment: dict[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments]
    variables = DEFAULT_ENVIRONMENT | ({} if has_nvidia_driver() else CPU_ENVIRONMENT) | dict(os.environ) | environment
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, **streams, **detached())


def _open_pipe(path: Path) -> IO[bytes]:
    return path.open("rb", buffering=0)


def _start_afresh(request: list[Any], environment: dict[str, str]) -> _Started:
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = _python("ftlaunch.processes.task", environment=environment, **streams)
    assert process.stdin and isinstance(process.stdout, io.BufferedReader)
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(to_json(request).encode())
    pipe = cast(IO[bytes], process.stdout.detach())
    return _Started(process.pid, process.poll, lambda: pipe)


class _Standby:
    def __init__(self, preload: Sequence[str], scratch: Path, environment: dict[str, str]) -> None:
        with (scratch / "standby.log").open("ab") as log:
            streams = {"stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            self._process = _python("ftlaunch.processes.standby", *preload, environment=environment, **streams)
        self._usable: bool | None = None
        self._statuses: dict[int, int] = {}

    def was_killed(self) -> bool:
        return bool(self._usable) and self._process.poll() is not None

    def fork(self, request: bytes, seconds: float) -> int | None:
        """Returns the child's pid; None if the standby is unusable, or stays silent for `seconds`."""
        assert self._process.stdin
        if self._usable is None:
            self._usable = bool(self._await("ready", seconds))
        if not self._usable:
            return None
        with suppress(BrokenPipeError):
            while request:
                request = request[self._process.stdin.write(request) :]
        pid = self._await("started", max(seconds, REMINDER_SECONDS))
        if not pid:
            return None
        self._statuses.pop(pid, None)
        return pid

    def close(self) -> None:
        with self._process:
            self._process.kill()

    def _read(self) -> dict[str, int] | None:
        assert self._process.stdout
        line = self._process.stdout.readline()
        reply: dict[str, int] | None = json.loads(line) if line else None
        if reply and "ended" in reply:
            self._statuses[reply["ended"]] = reply["status"]
        return reply

    def _await(self, field: str, seconds: float) -> int | None:
        assert self._process.stdout
        began = time.monotonic()
        while (left := began + seconds - time.monotonic()) > 0:
            if not select.select([self._process.stdout], [], [], min(left, REMINDER_SECONDS))[0]:
                say(f"still importing the libraries ({duration(time.monotonic() - began)})", console=err)
            elif not (reply := self._read()) or field in reply:
                return reply[field] if reply else None
        return None

    def poll(self, pid: int) -> int | None:
        assert self._process.stdout
        while pid not in self._statuses and select.select([self._process.stdout], [], [], 0)[0]:
            if self._read() is None:
                self._statuses[pid] = -signal.SIGKILL  # The standby died, and the kernel killed its children.
        return self._statuses.get(pid)
