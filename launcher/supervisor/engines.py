"""A vLLM server as a child of the supervisor. It outlives attempts, and is restarted while the workers wait."""

import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from ftlaunch.common.system import free_port
from ftlaunch.common.terminal import duration
from ftlaunch.failures.diagnosis import diagnose_lines
from ftlaunch.generation.engine_link import EngineLink, EngineState
from ftlaunch.processes.child import LOG_LINES, Child
from ftlaunch.processes.children import Children
from ftlaunch.processes.keeper import KEEP

STARTING_SECONDS = 1800
CHECK_SECONDS = 0.5
STARTS_THAT_NEVER_SERVED = 2


class Engine:
    """`command` gives the words for a port. `on_failure` gets what happened, before each restart."""

    def __init__(
        self,
        children: Children,
        link: EngineLink,
        command: Callable[[int], list[str]],
        environment: dict[str, str],
        log: Path,
        max_restarts: int,
        on_failure: Callable[[str, Path], None],
    ) -> None:
        self._children = children
        self._link = link
        self._command = command
        self._environment = environment
        self._log = log
        self._max_restarts = max_restarts
        self._on_failure = on_failure
        self._asker = ThreadPoolExecutor(1, "engine")
        self._has_served = False
        self._has_given_up = False
        self._failures = 0
        self._failed_on = ""
        """The weights that it had at its last failure. Failures count while the run gets to no newer ones."""
        self._start()

    def check(self) -> None:
        """Announces a server that has become ready, and replaces one that has died or is stuck. It never blocks."""
        if self._has_given_up:
            return
        if self._child.poll() is not None:
            self._fail(f"vLLM died: {self._last_words()}")
        elif self._link.is_reported_stuck(self._url):
            self._fail("vLLM was stuck: it computed no token, or failed every request")
        elif not self._is_ready and time.monotonic() - self._began > STARTING_SECONDS:
            self._fail(f"vLLM did not start in {duration(STARTING_SECONDS)}")
        elif not self._is_ready:
            self._ask_whether_ready()

    def stop(self) -> None:
        self._child.kill()
        self._asker.shutdown(wait=False)

    def _start(self) -> None:
        port = free_port()
        self._url = f"http://127.0.0.1:{port}"
        self._link.write(EngineState())
        self._child: Child[int] = self._children.start(
            KEEP(self._command(port), Path.cwd(), self._environment), log=self._log
        )
        self._began = self._asked_at = time.monotonic()
        self._is_ready = False
        self._asking: Future[bool] | None = None

    def _ask_whether_ready(self) -> None:
        from ftlaunch.generation.vllm_api import VllmApi  # Only a run with vLLM pays for importing an HTTP client.

        if self._asking and self._asking.done():
            self._is_ready = self._asking.result()
            self._asking = None
        if self._is_ready:
            self._has_served = True
            self._link.write(EngineState(self._url))
        elif not self._asking and time.monotonic() - self._asked_at > CHECK_SECONDS:
            self._asked_at = time.monotonic()
            self._asking = self._asker.submit(VllmApi(self._url).is_healthy)

    def _fail(self, message: str) -> None:
        self._child.kill()
        version = self._link.loaded_version()
        self._failures = 1 if version != self._failed_on else self._failures + 1
        self._failed_on = version
        allowed = self._max_restarts if self._has_served else min(self._max_restarts, STARTS_THAT_NEVER_SERVED - 1)
        if self._failures > allowed:
            self._has_given_up = True
            self._link.write(EngineState(failure=f"{message} ({self._failures} time(s) in a row; see {self._log})"))
            return
        self._on_failure(message, self._log)
        self._start()

    def _last_words(self) -> str:
        if self._child.has_failed():
            return self._child.diagnose().evidence
        found = diagnose_lines(self._child.output.last_lines()[-LOG_LINES:])
        return found.evidence if found else f"it exited with status {self._child.result()}"
