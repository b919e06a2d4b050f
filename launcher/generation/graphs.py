"""Replays a decoding step as a CUDA graph: one launch from the host, in place of hundreds."""

import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

log = logging.getLogger(__name__)


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Returns the stream of all captures. cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def refusing_waits() -> Iterator[None]:
    """Raises a `RuntimeError` where the host would wait for the device, which no graph can hold."""
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Graphs:
    """Runs a step plainly the first time, captures it the second time, and replays it from then on.

    A step must read and write the same tensors each time. `key` tells apart the steps that differ in anything else.
    `around_capture` goes around each capture, and may turn its failure into an error that ends the process.
    """

    def __init__(
        self, device: torch.device, around_capture: Callable[[], AbstractContextManager[object]] = nullcontext
    ) -> None:
        self._stream = _side_stream(device)
        self._around_capture = around_capture
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._pool = torch.cuda.graph_pool_handle()
        self.has_failed = False

    def run(self, key: Hashable, step: Callable[[], None]) -> None:
        if self.has_failed:
            step()
        elif key not in self._graphs:
            self._warm_up(step)
            self._graphs[key] = None
        elif graph := self._graphs[key] or self._capture(step):
            self._graphs[key] = graph
            graph.replay()
        else:
            step()

    def clear(self) -> None:
        """Forgets the graphs, whose tensors are about to be replaced."""
        self._graphs.clear()
        self._pool = torch.cuda.graph_pool_handle()

    def _warm_up(self, step: Callable[[], None]) -> None:
        """Lets the libraries set themselves up on the stream that will be captured."""
        current = torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            step()
        current.wait_stream(self._stream)

    def _capture(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph | None:
        graph = torch.cuda.CUDAGraph()
        # Other threads, which save checkpoints or watch NCCL, go on using CUDA meanwhile.
        capturing = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with torch.cuda.stream(self._stream), self._around_capture(), capturing:
                step()
        except RuntimeError:
            log.warning("the decoding step could not be captured as a CUDA graph", exc_info=True)
            self.has_failed = True
            return None
        return graph
