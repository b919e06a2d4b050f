"""The child's side of a `Host`: it keeps one object, and calls its methods on the main thread as it is asked."""

import asyncio
import inspect
import sys
import threading
import traceback
from concurrent.futures import Future
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Listener
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from ftlaunch.common.secrets import redacted
from ftlaunch.common.system import on_stop_signals
from ftlaunch.findings import Refusal

OWN_FOLDER = str(Path(__file__).parent.parent)
BUGS = (LookupError, TypeError, ValueError, AttributeError, NameError, ArithmeticError, AssertionError)
MOST_FRAMES = 8


@dataclass(frozen=True)
class Failed:
    """How a call of users' code went wrong."""

    problem: str
    """Completes "the reward ...", as in "raised KeyError: 'answer'"."""
    frames: str = ""
    """The part of the traceback that lies in the user's code and what that has called."""
    may_be_bug: bool = False
    """The error is of a kind that waiting seldom mends."""

    @classmethod
    def of(cls, problem: BaseException) -> "Failed":
        frames = [each for each in traceback.extract_tb(problem.__traceback__) if not _is_ours(each.filename)]
        lines = "".join(traceback.format_list(frames[:MOST_FRAMES])).rstrip()
        return cls(redacted(f"raised {type(problem).__name__}: {problem}"), redacted(lines), isinstance(problem, BUGS))


def _is_ours(file: str) -> bool:
    return file.startswith(OWN_FOLDER) or "concurrent" in Path(file).parts


@cache
def _lasting_loop() -> asyncio.AbstractEventLoop:
    """Returns the one event loop of this process. Users' clients and semaphores stay bound to it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop


def begin(result: Any) -> Future[Any]:
    """Takes what a function has returned, and starts to run it if the function is async."""

    async def awaited() -> Any:
        return await result

    if inspect.isawaitable(result):
        return asyncio.run_coroutine_threadsafe(awaited(), _lasting_loop())
    done: Future[Any] = Future()
    done.set_result(result)
    return done


def serve(address: str, kind: str, working_directory: str) -> None:
    """Answers each `(method, arguments)` with the result, a `Failed`, or a refusal's findings.

    `kind` names the object's class, and the first call is that of its constructor.
    """
    sys.path.append(working_directory)
    on_stop_signals(lambda *_: None)  # A scheduler signals every process, and the supervisor decides what follows.
    hosted = None
    with Listener(address) as listener:
        connection = listener.accept()
    while True:
        try:
            method, arguments = connection.recv()
        except EOFError:
            return
        try:
            if hosted is None:
                hosted = resolve_name(kind)(*arguments)
                connection.send(("returned", None))
            else:
                connection.send(("returned", getattr(hosted, method)(*arguments)))
        except Refusal as refusal:
            connection.send(("refused", refusal.findings))
        except BaseException as problem:  # Users' code may even call `sys.exit`.
            connection.send(("returned", Failed.of(problem)))
