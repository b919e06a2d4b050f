"""A function that runs in a child process: its declaration, and the child's side of a call."""

import faulthandler
import importlib
import json
import math
import os
import sys
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, get_args

from pydantic import validate_call

from ftlaunch.common.secrets import redact_output, redacted
from ftlaunch.common.serialization import to_json
from ftlaunch.common.system import die_with
from ftlaunch.findings import Finding, Refusal

P = ParamSpec("P")
R = TypeVar("R")


@dataclass
class ChildTask(Generic[P, R]):
    """Declares a function without importing it, as `ChildTask[[ARGUMENTS], RESULT]`. Both travel as JSON."""

    function: str
    """`module:function`."""
    doing: str
    """For messages: `fetching the weights`."""
    seconds: float
    idle_seconds: float = math.inf
    """For long tasks: how long one may neither compute, read, write nor print."""

    def __call__(self, *arguments: P.args, **options: P.kwargs) -> "Call[R]":
        return Call(self, arguments, get_args(self.__orig_class__)[1])  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Call(Generic[R]):
    task: ChildTask[..., R]
    arguments: tuple[Any, ...]
    result_type: type[R]


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What a child leaves behind, unless it dies without a word."""

    result: Any = None
    error: str = ""
    """A traceback, or the message of a refusal."""
    findings: list[Finding] = field(default_factory=list)
    time: float = field(default_factory=time.time)


def run_task(function: str, arguments: list[Any], environment: dict[str, str], outcome_file: str) -> NoReturn:
    os.environ.update(environment)
    faulthandler.enable()
    redact_output()
    try:
        module, _, name = function.partition(":")
        outcome = Outcome(result=validate_call(getattr(importlib.import_module(module), name))(*arguments))
    except Refusal as refusal:
        outcome = Outcome(error=str(refusal) or "refused", findings=refusal.findings)
    except BaseException:
        outcome = Outcome(error=redacted(traceback.format_exc()))
        with suppress(OSError):
            print(outcome.error, file=sys.stderr)
    try:
        Path(outcome_file).write_text(to_json(outcome), encoding="utf-8")
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        # No interpreter shutdown: after a fault, the destructors of CUDA and NCCL can hang.
        os._exit(1 if outcome.error else 0)


if __name__ == "__main__":
    die_with(int(sys.argv[1]))
    run_task(*json.loads(sys.stdin.read()))
