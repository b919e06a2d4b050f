"""Runs users' code in processes of its own, where a call that hangs or crashes costs only that process.

Nothing here blocks. A function that must wait is a generator, `Waiting`, so that one thread can follow many calls.
"""

import math
import sys
import time
from collections.abc import Callable, Generator, Sequence
from itertools import count
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any, TypeVar

from ftlaunch.common.system import local_address
from ftlaunch.findings import Refusal
from ftlaunch.processes.child import Child
from ftlaunch.processes.children import IMPORT_SECONDS, Children
from ftlaunch.processes.hosting import Failed
from ftlaunch.processes.task import ChildTask

T = TypeVar("T")
Waiting = Generator[None, None, T]
SERVE = ChildTask[[str, str, str], None]("ftlaunch.processes.hosting:serve", "running your code", seconds=math.inf)
POLL_SECONDS = 0.001


class CallFailed(Exception):
    """`what` names the user's function, as in "the tool search"."""

    def __init__(self, what: str, failed: Failed) -> None:
        super().__init__(f"{what} {failed.problem}")
        self.failed = failed


def wait_for(waiting: Waiting[T], on_wait: Callable[[], object] = lambda: None) -> T:
    """Blocks until the result is there."""
    while True:
        try:
            next(waiting)
        except StopIteration as end:
            result: T = end.value
            return result
        on_wait()
        time.sleep(POLL_SECONDS)


class Hosts:
    """Forks hosts from a process that has imported the user's files once. They end when this process does."""

    def __init__(
        self, references: Sequence[str], working_directory: str, folder: Path | None, environment: dict[str, str]
    ) -> None:
        modules = ["ftlaunch.rewards.hosted", "ftlaunch.rl.hosted"]
        self._children = Children([*modules, *references], folder, environment)
        self._working_directory = working_directory
        self._numbers = count()

    def start(self, kind: str) -> tuple[Child[None], str]:
        """Returns a new process for an object of this class, and the address at which it will listen."""
        address = local_address(self._children.scratch, f"host-{next(self._numbers)}")
        return self._children.start(SERVE(address, kind, self._working_directory), on_line=_print), address

    def close(self) -> None:
        self._children.__exit__()


def _print(line: str) -> None:
    sys.stderr.write(line)


class Host:
    """An object in another process. After `end`, or a death, the next call starts both afresh."""

    def __init__(self, hosts: Hosts, kind: str, *arguments: Any) -> None:
        """`kind` names the object's class as `module:Class`, and `arguments` are for its constructor."""
        self._hosts = hosts
        self._kind = kind
        self._arguments = arguments
        self._child: Child[None] | None = None
        self._connection: Any = None

    def call(self, what: str, seconds: float, method: str, *arguments: Any) -> Waiting[Any]:
        """Returns a method's result. Raises `CallFailed`, which blames `what`, if it fails or takes too long."""
        try:
            if self._child is None or self._child.poll() is not None:
                yield from self._start(what)
            result = yield from self._exchange(what, seconds, method, arguments)
        except BaseException:  # Its answer must not be taken for the next call's.
            self.end()
            raise
        if isinstance(result, Failed):
            raise CallFailed(what, result)
        return result

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def end(self) -> None:
        if self._child:
            self._child.kill()
        if self._connection:
            self._connection.close()
        self._child = None
        self._connection = None

    def _start(self, what: str) -> Waiting[None]:
        self.end()
        self._child, address = self._hosts.start(self._kind)
        deadline = time.monotonic() + IMPORT_SECONDS
        while self._connection is None:
            try:
                self._connection = Client(address)
            except OSError:
                self._check(what, deadline, IMPORT_SECONDS)
                yield
        if failed := (yield from self._exchange(what, IMPORT_SECONDS, "__init__", self._arguments)):
            raise CallFailed(what, failed)

    def _exchange(self, what: str, seconds: float, method: str, arguments: Any) -> Waiting[Any]:
        assert self._child
        deadline = time.monotonic() + seconds
        try:
            self._connection.send((method, arguments))
            while not self._connection.poll():
                self._check(what, deadline, seconds)
                yield
            outcome, result = self._connection.recv()
        except (EOFError, OSError):
            self._child.wait(1)
            raise self._death(what) from None
        if outcome == "refused":
            raise Refusal(*result)
        return result

    def _check(self, what: str, deadline: float, seconds: float) -> None:
        assert self._child
        if self._child.poll() is not None:
            raise self._death(what)
        if time.monotonic() > deadline:
            raise CallFailed(what, Failed(f"hangs: it gave no answer in {seconds:g} s"))

    def _death(self, what: str) -> CallFailed:
        assert self._child
        return CallFailed(what, Failed(f"ended its process ({self._child.diagnose().evidence})"))
