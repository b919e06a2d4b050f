"""Runs the command in a fork of a process that has done the imports, which are most of a tiny run's time.

Supervisor, standby and workers are still real processes. Only the start of two interpreters is left out.
"""

import atexit
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path
from unittest.mock import patch

from ftlaunch import cli
from ftlaunch.common.system import has_nvidia_driver, on_stop_signals
from ftlaunch.processes import children, standby
from ftlaunch.processes.task import ChildTask
from tests.scripts import forked

PRELOAD = [
    "tests.warm",
    "ftlaunch.commands.train",
    "ftlaunch.launch.main",
    "ftlaunch.launch.command",
    "ftlaunch.launch.sweep",
    "ftlaunch.worker.main",
    "ftlaunch.launch.preflight",
    "ftlaunch.worker.session",
    "ftlaunch.serving.chat",
    "ftlaunch.evaluation.comparison",
    "ftlaunch.evaluation.evaluation",
    "ftlaunch.export.export",
    "ftlaunch.prediction.prediction",
    "ftlaunch.recipes.sft",
    "ftlaunch.recipes.dpo",
    "transformers.models.llama.modeling_llama",
    "tests.warm_caches",
    *([] if has_nvidia_driver() else ["ftlaunch.recipes.grpo"]),  # Its imports would start CUDA.
]
COMMAND = ChildTask[[dict], int]("tests.warm:_command", "running ftlaunch", seconds=600)
start_python = children._python


@cache
def _forks():
    paths = [str(Path(__file__).parent.parent), *filter(None, [os.getenv("PYTHONPATH")])]
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(paths)):
        forks = children.Children(PRELOAD)
    atexit.register(forks.__exit__)
    return forks


class Launch:
    """As much of `Popen` as the tests use. With `merged`, standard error goes where standard output does."""

    def __init__(self, words, *, variables=None, cwd=None, input="", merged=False):
        self.args, self._folder = words, tempfile.TemporaryDirectory()
        stdin, self._stdout, self._stderr = (Path(self._folder.name) / name for name in ("stdin", "stdout", "stderr"))
        for stream, text in ((stdin, input), (self._stdout, ""), (self._stderr, "")):
            stream.write_text(text)
        request = {"words": words, "env": {**os.environ, **(variables or {})}, "cwd": str(cwd or Path.cwd())}
        request["streams"] = [str(stdin), str(self._stdout), str(self._stdout if merged else self._stderr)]
        self._child = _forks().start(COMMAND(request))
        self.pid, self.poll = self._child.pid, self._child.poll

    @property
    def returncode(self):
        return self._child.result() if self._child.has_returned() else self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def communicate(self, timeout=60):
        status, output = self._child.wait(timeout), (self._stdout.read_text(), self._stderr.read_text())
        if status is None:
            raise subprocess.TimeoutExpired(self.args, timeout, *output)
        return output

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._folder.cleanup()


def run(words, *, timeout, **options):
    """As `subprocess.run`, with the output captured."""
    with Launch(words, **options) as launch:
        output = launch.communicate(timeout)
        return subprocess.CompletedProcess(words, launch.returncode, *output)


def _command(request):
    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    os.dup2(os.open(request["streams"][0], os.O_RDONLY), 0)
    os.dup2(os.open(request["streams"][1], os.O_WRONLY | os.O_APPEND), 1)
    os.dup2(os.open(request["streams"][2], os.O_WRONLY | os.O_APPEND), 2)
    del sys.stdout.write, sys.stderr.write  # A child masks what it prints, which would hide the command's leaks.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    on_stop_signals(signal.SIG_DFL)
    children._python = _fork_the_standby
    if os.environ.get("FORKED_SCRIPTS"):
        forked.in_place_of_interpreters()
    try:
        if request["words"][:1] == ["torchrun"]:
            return _torchrun(request["words"][1:])
        return cli.main(request["words"])
    except SystemExit as exit:  # argparse's
        return exit.code


def _torchrun(words):
    """torchrun's own agent, rendezvous and restarts. It forks its ranks, where it would start interpreters."""
    from torch.distributed import run

    place = words.index("--")
    run.main([*words[:place], "--start-method=fork", "--run-path", __file__, *words[place + 1 :]])
    return 0


def _fork_the_standby(module, *arguments, **options):
    if module == standby.__name__:
        return _ForkedStandby(list(arguments), options["stderr"], options["environment"])
    return start_python(module, *arguments, **options)


class _ForkedStandby:
    """As much of `Popen` as `Children` uses."""

    def __init__(self, preload, log, environment):
        (requests, to_standby), (from_standby, replies), parent = os.pipe(), os.pipe(), os.getpid()
        if not (pid := os.fork()):
            try:
                os.setsid()
                for number, descriptor in enumerate((requests, replies, log.fileno())):
                    os.dup2(descriptor, number)
                for descriptor in (requests, to_standby, from_standby, replies):
                    os.close(descriptor)
                os.environ.update(children.DEFAULT_ENVIRONMENT | dict(os.environ) | environment)
                sys.stdin = os.fdopen(0, closefd=False)
                standby.main(parent, preload)
            finally:
                os._exit(1)
        os.close(requests)
        os.close(replies)
        self.pid, self.status = pid, None
        self.stdin, self.stdout = os.fdopen(to_standby, "wb", 0), os.fdopen(from_standby, "rb", 0)

    def poll(self, options=os.WNOHANG):
        if self.status is None and (ended := os.waitpid(self.pid, options))[0]:
            self.status = os.waitstatus_to_exitcode(ended[1])
        return self.status

    def kill(self):
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stdin.close()
        self.stdout.close()
        self.poll(0)


if __name__ == "__main__" and (status := cli.main(sys.argv[1:])):  # as a rank of torchrun
    sys.exit(status)
