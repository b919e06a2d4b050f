"""Keeps what gradient checkpointing saves in host memory, and copies it there and back while the GPU computes.

A layer's tensors leave during the next layer's forward pass, and return during the next layer's backward pass. The
copies have a stream of their own. Device memory is taken and freed only on the compute stream, after that has waited
for the copy, so the peak does not depend on how far the host runs ahead.
"""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

PIECE_BYTES = 2**26
"""torch rounds pinned blocks up to a power of two, and keeps them by size. Equal pieces waste little."""


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    """Cuts a dense tensor's memory, whatever the order of its dimensions."""
    return tuple(tensor.as_strided((tensor.numel(),), (1,)).split(PIECE_BYTES // tensor.element_size()))


class HostCopy:
    """One tensor, on its way to host memory or back."""

    def __init__(self, tensor: Tensor) -> None:
        self._on_device: Tensor | None = tensor.detach()
        self._layout = tensor.shape, tensor.stride()
        self._dtype = tensor.dtype
        self._compute_stream = torch.cuda.current_stream(tensor.device)
        self._copied: Any = None
        pieces = _pieces(self._on_device)
        self._on_host = [torch.empty(len(piece), dtype=tensor.dtype, pin_memory=True) for piece in pieces]
        self._start_copies(self._on_host, pieces)

    def release(self) -> None:
        """Frees the device's tensor, for work that is queued from now on."""
        self._wait()
        self._on_device = None

    def prefetch(self) -> None:
        """Starts to bring the tensor back."""
        if self._on_device is None:
            self._on_device = torch.empty_strided(*self._layout, dtype=self._dtype, device=self._compute_stream.device)
            self._start_copies(_pieces(self._on_device), self._on_host)

    def take(self) -> Tensor:
        """Returns the tensor on its device, and holds it there no longer."""
        self.prefetch()
        tensor = self._on_device
        assert tensor is not None
        self.release()
        return tensor

    def _start_copies(self, targets: Any, sources: Any) -> None:
        stream = _copy_stream(self._compute_stream.device)
        stream.wait_stream(self._compute_stream)
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = stream.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            self._compute_stream.wait_event(self._copied)
            self._copied = None

    def __del__(self) -> None:
        self._wait()  # A pass that failed must not free memory that a copy still writes to.


class LayerCopies:
    """The tensors of one layer's pass."""

    def __init__(self, before: "LayerCopies | None") -> None:
        """`before` is the layer that was computed before this one."""
        self._before = before
        self._copies: weakref.WeakSet[HostCopy] = weakref.WeakSet()

    def keep(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Starts a tensor's copy, and returns the function that gives the tensor back."""
        if not (tensor.is_cuda and tensor.ndim > 1 and tensor.numel() and _is_dense(tensor)):
            kept = tensor.detach()
            return lambda: kept
        copy = HostCopy(tensor)
        self._copies.add(copy)

        def take() -> Tensor:
            tensor = copy.take()
            for earlier in self._before._copies if self._before else ():
                earlier.prefetch()
            return tensor

        return take

    def release_layer_before(self) -> None:
        """Frees the device's tensors of the layer before, whose copies have had this layer's time to finish."""
        for copy in self._before._copies if self._before else ():
            copy.release()


def _is_dense(tensor: Tensor) -> bool:
    by_stride = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor.permute(by_stride).is_contiguous()
