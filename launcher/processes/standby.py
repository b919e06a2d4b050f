"""A process that has done the slow imports and touched no device. Every child is a fork of it, and starts at once.

Each line that it reads has the pipe for a child's output, and then the arguments of `run_task`. It answers with lines
of JSON: `{"ready"}`, `{"started"}` and `{"ended", "status"}`.
"""

import ctypes
import gc
import importlib
import json
import os
import select
import signal
import sys
from contextlib import suppress
from types import ModuleType

from ftlaunch.common.system import die_with, has_nvidia_driver, on_stop_signals
from ftlaunch.common.user_code import load_seeded
from ftlaunch.processes.task import run_task

CUDA_ERROR_NOT_INITIALIZED = 3


def device_is_untouched() -> bool:
    """A fork of a process that has initialized the driver cannot use the GPU."""
    torch = sys.modules.get("torch")
    if torch and (torch.cuda.is_initialized() or torch.version.hip):  # ROCm cannot be asked without touching it.
        return False
    if torch and torch.version.cuda and has_nvidia_driver() and _torch_refuses_forks(torch):
        return False
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return True
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == CUDA_ERROR_NOT_INITIALIZED)


def _torch_refuses_forks(torch: ModuleType) -> bool:
    """Asks a fork. torch keeps its own record of having met CUDA, which may be set while the driver is untouched."""
    if (pid := os.fork()) == 0:
        os._exit(int(torch.cuda._is_in_bad_fork()))
    return os.waitpid(pid, 0)[1] != 0


def _print_to(pipe: str) -> None:
    descriptor = os.open(pipe, os.O_WRONLY)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.close(descriptor)


def main(parent: int, modules: list[str]) -> None:
    die_with(parent)
    on_stop_signals(signal.SIG_IGN)
    replies = os.dup(1)
    os.dup2(2, 1)

    def reply(**fields: int) -> None:
        os.write(replies, json.dumps(fields).encode() + b"\n")

    gc.disable()  # Collecting during the imports finds nothing, and takes a fifth of their time.
    for module in modules:
        with suppress(Exception):  # The child that needs it fails in the same way, and reports it.
            if ":" in module:
                load_seeded(module, "code")
            else:
                importlib.import_module(module)
    gc.freeze()
    gc.enable()
    reply(ready=device_is_untouched())

    while True:
        if select.select([0], [], [], 0.02)[0]:
            line = sys.stdin.readline()
            if not line:
                os._exit(0)
            standby = os.getpid()
            if (pid := os.fork()) == 0:
                die_with(standby)
                os.close(replies)
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                pipe, *arguments = json.loads(line)
                _print_to(pipe)
                run_task(*arguments)
            reply(started=pid)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                reply(ended=ended[0], status=os.waitstatus_to_exitcode(ended[1]))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
