"""Runs a script in a fork that has done the imports, as `python SCRIPT` would run it.

With FORKED_SCRIPTS set, `ftlaunch run -- python SCRIPT` does so too. Only the interpreter's start is left out.
"""

import atexit
import os
import runpy
import signal
import sys
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch

from ftlaunch import attach
from ftlaunch.launch import command
from ftlaunch.processes import children, keeper
from ftlaunch.processes.task import ChildTask
from ftlaunch.supervisor import command as supervisor

ALONE = ChildTask[[list[str], Path, dict[str, str]], int]("tests.scripts.forked:call", "running a script", seconds=300)


def in_place_of_interpreters():
    command.Children = lambda _preload=None: children.Children(["tests.scripts.forked"])
    keeper.subprocess = SimpleNamespace(call=call, DEVNULL=None)
    if "LONG_ATTEMPT_SECONDS" in os.environ:
        supervisor.LITTLE_WORK_SECONDS = float(os.environ["LONG_ATTEMPT_SECONDS"])


def call(words, cwd, env, **_streams):
    """Returns the exit status of `python SCRIPT ...`. Commands joined by `;` run in turn, as in a shell."""
    if ";" in words:
        place = words.index(";")
        call(words[:place], cwd, env)
        return call(words[place + 1 :], cwd, env)
    pid = os.fork()
    if not pid:
        os._exit(_run(words[1:], cwd, env))
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _run(words, cwd, env):
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    torch.seed()
    atexit._clear()
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path[:0] = [str(Path(word).absolute().parent) for word in words if word.endswith(".py")]
    try:
        if "FTLAUNCH_ATTACH" in env:
            _attach()
        (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
        return 0
    except SystemExit as exit:
        return exit.code or 0
    except BaseException as problem:
        sys.last_value = problem
        traceback.print_exc()
        return 1
    finally:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        sys.stderr.flush()


def _attach():
    """Does what sitecustomize.py does, and makes up for the imports that it has missed."""
    folder = Path(attach.__file__).parent
    sys.path.insert(0, str(folder))
    attachments = runpy.run_path(str(folder / "sitecustomize.py"))["ATTACHMENTS"]
    for library, attachment in attachments.items():
        if library in sys.modules:
            __import__(attachment)
            sys.modules[attachment].attach(sys.modules[library])
