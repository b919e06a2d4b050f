"""Captures and replays CUDA graphs. As on a GPU, a replay works on the addresses and the scalars of the capture."""

import ctypes
import traceback
from collections import Counter, defaultdict

import torch

driver = ctypes.CDLL("libcuda.so.1")
counts = Counter()
"""The host's `launches` and `waits`, and the `captures`."""
kernels = defaultdict(list)
overwritten = []


def is_capturing():
    return bool(driver.sim_capture()) and torch.cuda.is_current_stream_capturing()


def refuse_wait():
    driver.sim_invalidate_capture()
    raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def remember(views):
    """A capture runs nothing. Its kernels run here for their results' shapes, and what they wrote is put back."""
    overwritten.extend((view, view.clone()) for view in views if torch.is_tensor(view) and view.numel())


def record(kernel):
    kernels[driver.sim_capture()].append(kernel)


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def end_capture(_graph):
    counts["captures"] += 1
    while overwritten:
        view, before = overwritten.pop()
        view.copy_(before)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def replay(graph):
    counts["launches"] += 1
    try:
        with torch._C._DisableAutocast(), torch.no_grad():
            for kernel in kernels[graph]:
                kernel()
    except Exception:
        traceback.print_exc()
        return False
    return True


driver.sim_serve_graphs(end_capture, replay)
