"""Asks the process that keeps a `Run`'s model loaded."""

import atexit
import json
import subprocess
import sys
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ftlaunch.common.serialization import from_json
from ftlaunch.common.system import detached
from ftlaunch.findings import Finding, Refusal

COMMAND = [sys.executable, "-P", "-X", "utf8", "-m", "ftlaunch"]
"""UTF-8 on both ends of the pipes: Windows' own code page cannot hold every prompt."""


class _Resident:
    """Runs commands in one process that stays, so that a model is loaded once for many calls."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[str] | None = None
        self._lock = threading.Lock()
        atexit.register(self.close)

    def ask(self, *words: object) -> Any:
        """Returns the command's JSON, or raises its `Refusal`."""
        request = json.dumps({"words": list(map(str, words)), "folder": str(Path.cwd())})
        with self._lock:
            if not self._process or self._process.poll() is not None:
                self._start()
            assert self._process and self._process.stdin and self._process.stdout
            try:
                print(request, file=self._process.stdin, flush=True)
                line = self._process.stdout.readline()
            except BaseException:  # After an interrupt, its answer would be taken for the next call's.
                self.close()
                raise
        if not line:
            status = self._process.wait()
            raise RuntimeError(f"the model's process ended with status {status}; its last words are above")
        answer = json.loads(line)
        if "result" not in answer:
            raise Refusal(*(from_json(Finding, finding) for finding in answer["findings"]))
        return answer["result"]

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self._process = None

    def _start(self) -> None:
        streams: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = [*COMMAND[:-1], "ftlaunch.api.resident"]
        self._process = subprocess.Popen(command, encoding="utf-8", errors="replace", **streams, **detached())
        threading.Thread(target=_show, args=[self._process.stderr], daemon=True).start()


def _show(lines: Iterable[str]) -> None:
    for line in lines:
        print(line, end="", file=sys.stderr)


RESIDENT = _Resident()
