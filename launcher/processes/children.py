"""Starts functions in child processes, so that the supervisor itself never imports torch or touches a device."""

import json
import math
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
from pathlib import Path
from typing import Any, Self

from ftlaunch.common.serialization import from_json, read_json, to_json
from ftlaunch.common.system import CAN_FORK, detached, has_nvidia_driver, kill_tree
from ftlaunch.common.terminal import duration, err, say
from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import diagnose_exit, diagnose_lines
from ftlaunch.findings import Finding, Refusal, refuse
from ftlaunch.processes.task import Task

POLL_SECONDS = 0.02
REMINDER_SECONDS = 30
DEFAULT_ENVIRONMENT = {
    "PYTHONUNBUFFERED": "1",
    "PYTHONIOENCODING": "utf-8:backslashreplace",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # Lets imports ask about CUDA without initializing it.
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    # OpenMP's threads otherwise spin for so long that one busy neighbour slows CPU training tenfold.
    "GOMP_SPINCOUNT": "2000",
}
# For tensors on the heap: huge pages are faster, and glibc's cache of small blocks keeps freed tensors from merging.
CPU_ENVIRONMENT = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"}


@dataclass(frozen=True)
class Child:
    pid: int
    log: Path
    outcome_file: Path
    poll: Callable[[], int | None]
    """The exit status, negative for a signal; None while it runs."""

    def wait(self, seconds: float | None = None) -> int | None:
        deadline = None if seconds is None else time.monotonic() + seconds
        while (status := self.poll()) is None and (deadline is None or time.monotonic() < deadline):
            time.sleep(POLL_SECONDS)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            kill_tree(self.pid)
            self.wait(30)  # A process stuck in a driver call may never end.

    def outcome(self) -> dict[str, Any]:
        """`result`; or `error`, `time` and perhaps `findings`; or nothing, when it died without a word."""
        try:
            return dict(read_json(self.outcome_file))
        except (OSError, ValueError):
            return {}

    def log_tail(self, size: int = 2**18) -> list[str]:
        try:
            with self.log.open("rb") as file:
                file.seek(max(0, self.log.stat().st_size - size))
                return file.read().decode(errors="replace").splitlines()
        except OSError:
            return []

    def result(self, doing: str, seconds: float | None = None) -> Any:
        """Waits for the function's result. Any other end is a `Refusal` that says what it was `doing`."""
        began = time.monotonic()
        try:
            while (status := self.wait(min(REMINDER_SECONDS, seconds or math.inf))) is None:
                if (waited := time.monotonic() - began) >= (seconds or math.inf):
                    break
                say(f"still {doing} ({duration(waited)})", console=err)
        finally:
            self.kill()
        outcome = self.outcome()
        if "result" in outcome:
            return outcome["result"]
        if "findings" in outcome:
            raise Refusal(*(from_json(Finding, finding) for finding in outcome["findings"]))
        if status is None:
            raise refuse("hang", f"{doing} did not finish in {seconds:g} s", "run `ftlaunch doctor`")
        found = diagnose_lines(outcome.get("error", "").splitlines() or self.log_tail()) or diagnose_exit(status)
        fix = found.fix or CAUSES[found.cause].fix
        if found.cause == "unknown":
            with tempfile.NamedTemporaryFile(prefix="ftlaunch-", suffix=".log", delete=False) as kept:
                kept.write(self.log.read_bytes())
            fix = f"the traceback is in {kept.name}"
        raise refuse(found.cause, f"{doing} failed: {found.evidence}", fix)


class Children:
    """Forks children from a standby that has imported `preload`; where that is unsafe, starts them afresh."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        self.scratch = Path(tempfile.mkdtemp(prefix="ftlaunch-"))
        self._preload = preload
        self._children: list[Child] = []
        self._standby = _Standby(preload, self.scratch) if CAN_FORK and preload else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for child in self._children:
            child.kill()
        if self._standby:
            self._standby.close()
        shutil.rmtree(self.scratch, ignore_errors=True)

    def start(
        self, function: str, argument: Any = None, *, environment: dict[str, str] | None = None, log: Path | None = None
    ) -> Child:
        """Calls `module:function` with `argument`, in which dataclasses arrive as dictionaries."""
        stem = self.scratch / f"child-{len(self._children)}"
        log, outcome = log or stem.with_suffix(".log"), stem.with_suffix(".json")
        task = Task(
            function=function, argument=argument, environment=environment or {}, log=str(log), outcome=str(outcome)
        )
        if self._standby and self._standby.was_killed():
            self._standby = _Standby(self._preload, self.scratch)
        started = self._standby.fork(task) if self._standby else None
        if not started:
            if self._standby:
                self._standby.close()
                self._standby = None
            started = _start_afresh(task)
        self._children.append(Child(started[0], log, outcome, started[1]))
        return self._children[-1]


Started = tuple[int, Callable[[], int | None]]


def _python(module: str, *arguments: str, environment: dict[str, str], **streams: Any) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-P", "-m", module, str(os.getpid()), *arguments]
    variables = DEFAULT_ENVIRONMENT | ({} if has_nvidia_driver() else CPU_ENVIRONMENT) | dict(os.environ) | environment
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, **streams, **detached())


def _start_afresh(task: Task) -> Started:
    with Path(task.log).open("ab") as log:
        process = _python("ftlaunch.processes.task", environment=task.environment, stdout=log, stderr=log)
    assert process.stdin
    with suppress(BrokenPipeError), process.stdin:
        process.stdin.write(to_json(task).encode())
    return process.pid, process.poll


class _Standby:
    def __init__(self, preload: Sequence[str], scratch: Path) -> None:
        with (scratch / "standby.log").open("ab") as log:
            streams = {"stdout": subprocess.PIPE, "stderr": log, "bufsize": 0}
            self._process = _python("ftlaunch.processes.standby", *preload, environment={}, **streams)
        self._usable: bool | None = None
        self._statuses: dict[int, int] = {}

    def was_killed(self) -> bool:
        return bool(self._usable) and self._process.poll() is not None

    def fork(self, task: Task) -> Started | None:
        assert self._process.stdin
        if self._usable is None:
            self._usable = bool(self._await("ready"))
        if not self._usable:
            return None
        with suppress(BrokenPipeError):
            request = memoryview(to_json(task).encode() + b"\n")
            while request:
                request = request[self._process.stdin.write(request) :]
        pid = self._await("started")
        if not pid:
            return None
        self._statuses.pop(pid, None)
        return pid, lambda: self._poll(pid)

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

    def _await(self, field: str) -> int | None:
        while reply := self._read():
            if field in reply:
                return reply[field]
        return None

    def _poll(self, pid: int) -> int | None:
        assert self._process.stdout
        while pid not in self._statuses and select.select([self._process.stdout], [], [], 0)[0]:
            if self._read() is None:
                self._statuses[pid] = -signal.SIGKILL  # The standby died, and the kernel killed its children.
        return self._statuses.get(pid)
