"""The one place that knows how Linux, macOS and Windows differ."""

import ctypes
import faulthandler
import os
import platform
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

WITHOUT_TRITON = {"TORCH_DISABLE_NATIVE_JIT": "1"}
"""Otherwise torch hands some eager operators to Triton, which needs a C compiler and has no fallback."""
CAN_FORK = sys.platform == "linux"
"""Forking after torch's imports is unsafe on macOS and impossible on Windows."""
INTERRUPT = getattr(signal, "CTRL_BREAK_EVENT", signal.SIGINT)
"""What asks a `detached` child to stop."""
RENAME_SECONDS = 10
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
_SEEKING = threading.Lock()


def has_nvidia_driver() -> bool:
    """Looks for the driver's library, on Linux and WSL. Loading that does not start it."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def spills_gpu_memory() -> bool:
    """On Windows, and under it in WSL, NVIDIA's driver falls back on host memory when a GPU is full."""
    return sys.platform == "win32" or "WSL_DISTRO_NAME" in os.environ or "microsoft" in platform.release().lower()


def stop_signals() -> list[signal.Signals]:
    """The signals that ask for a checkpoint and an exit. `nohup` ignores SIGHUP, and then so do we."""
    names = ["SIGTERM", "SIGINT", "SIGUSR1", "SIGBREAK"]
    if sys.platform != "win32" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        names.append("SIGHUP")
    return [signal.Signals[name] for name in names if hasattr(signal, name)]


def on_stop_signals(handler: Callable[[int, Any], None] | signal.Handlers) -> None:
    for number in stop_signals():
        signal.signal(number, handler)


def detached() -> dict[str, Any]:
    """`Popen` arguments that keep the terminal's Ctrl-C from a child: the supervisor decides what it means."""
    if sys.platform == "win32":
        import subprocess

        return {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
    return {"start_new_session": True}


def die_with(parent: int) -> None:
    """Ends this process when `parent` ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        return

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            psutil.Process(parent).wait()
        kill_descendants(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def adopt_orphans() -> None:
    """After `die_with`: makes this process the parent of all that its children leave, and takes them with it."""
    if sys.platform != "linux":
        return

    def end(*_: object) -> None:
        kill_descendants(os.getpid())
        os._exit(1)

    signal.signal(signal.SIGALRM, end)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGALRM)


def kill_descendants(pid: int) -> None:
    for process in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.kill()


def kill_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def serve_stack_requests(request_file: Path) -> None:
    """Lets `request_stacks` make this process write every thread's stack to its log."""
    if sys.platform != "win32":
        faulthandler.register(signal.SIGUSR2, all_threads=True)
        return

    def watch() -> None:
        while not request_file.exists():
            time.sleep(0.2)
        faulthandler.dump_traceback(all_threads=True)

    threading.Thread(target=watch, daemon=True).start()


def request_stacks(pid: int, request_file: Path) -> None:
    if sys.platform == "win32":
        request_file.touch()
        return
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGUSR2)
        os.kill(pid, signal.SIGCONT)  # A stopped process answers only once it runs.


def free_port(address: str = "127.0.0.1") -> int:
    with socket.socket() as probe:
        probe.bind((address, 0))
        return int(probe.getsockname()[1])


def flush_to_disk(path: Path) -> None:
    """Flushes a file or, except on Windows, which has no such call, a folder."""
    if sys.platform == "win32" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def open_descriptor(path: Path) -> int:
    """Opens a file for `read_at`."""
    return os.open(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))


def read_at(descriptor: int, start: int, count: int) -> bytes:
    """Reads from a place in a file, whatever other threads and forks read meanwhile."""
    if sys.platform != "win32":
        return os.pread(descriptor, count, start)
    with _SEEKING:
        os.lseek(descriptor, start, os.SEEK_SET)
        return os.read(descriptor, count)


def rename(source: Path, target: Path) -> Path:
    """Replaces a file. Windows refuses while anyone has either open, as readers and virus scanners briefly do."""
    deadline = time.monotonic() + (RENAME_SECONDS if sys.platform == "win32" else 0)
    while time.monotonic() < deadline:
        with suppress(PermissionError):
            return source.replace(target)
        time.sleep(0.05)
    return source.replace(target)


def keep_freed_memory() -> None:
    """Keeps glibc from handing freed activations back: faulting them in again takes a tenth of a CPU step."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def own_memory_limit() -> int | None:
    """This process's `ulimit -d`."""
    if sys.platform != "linux":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_DATA)[0]
    return None if limit == resource.RLIM_INFINITY else limit


def local_address(folder: Path, name: str) -> str:
    """Returns an address for `multiprocessing.connection` that only this machine can reach."""
    return rf"\\.\pipe\{folder.name}-{name}" if sys.platform == "win32" else str(folder / name)
