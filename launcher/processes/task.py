"""A child process's side: calls one function, and leaves its result or its error in a file."""

import faulthandler
import importlib
import json
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from ftlaunch.common.serialization import from_json, to_json
from ftlaunch.common.system import die_with
from ftlaunch.findings import Refusal


@dataclass(frozen=True, kw_only=True)
class Task:
    function: str
    """`module:function`; it takes `argument`, and returns something that JSON can hold."""
    argument: Any
    environment: dict[str, str]
    log: str
    outcome: str


def run_task(task: Task) -> NoReturn:
    os.environ.update(task.environment)
    log = os.open(task.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    status = 1
    try:
        module, _, name = task.function.partition(":")
        outcome = {"result": getattr(importlib.import_module(module), name)(task.argument)}
        status = 0
    except Refusal as refusal:
        outcome = {"findings": refusal.findings, "error": str(refusal), "time": time.time()}
    except BaseException:
        outcome = {"error": traceback.format_exc(), "time": time.time()}
        with suppress(OSError):
            print(outcome["error"], file=sys.stderr)
    try:
        Path(task.outcome).write_text(to_json(outcome), encoding="utf-8")
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        # No interpreter shutdown: after a fault, the destructors of CUDA and NCCL can hang.
        os._exit(status)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    run_task(from_json(Task, json.loads(sys.stdin.read())))
