"""Gradient checkpointing: a layer keeps its input, and is computed again for the backward pass.

A selective checkpoint also keeps attention's output. On long examples, attention is most of a layer's work, and its
output a small part of a layer's memory.
"""

import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ftlaunch.compute.host_copies import LayerCopies
from ftlaunch.compute.passes import Pass, current_pass, inside
from ftlaunch.model import internals

Keep = Callable[[Tensor], Callable[[], Tensor]]
ATTENTION_OPERATORS = {
    "torch_attn::_varlen_attn",
    "aten::_scaled_dot_product_flash_attention",
    "aten::_scaled_dot_product_flash_attention_for_cpu",
    "aten::_scaled_dot_product_efficient_attention",
}


class _KeptAttention(TorchDispatchMode):
    """Keeps the results of a layer's attention kernels, and returns them in their place when it is computed again."""

    def __init__(self, keep: Keep) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._keep = keep
        self._results: deque[list[Any]] = deque()
        self.is_replaying = False

    def __torch_dispatch__(self, operator: Any, _types: Any, arguments: Any = (), options: Any = None) -> Any:
        is_attention = operator.name() in ATTENTION_OPERATORS
        if is_attention and self.is_replaying and self._results:
            return tuple(each() if callable(each) else each for each in self._results.popleft())
        results = operator(*arguments, **(options or {}))
        if is_attention and not self.is_replaying:
            self._results.append([self._keep(each) if isinstance(each, Tensor) else each for each in results])
        return results


_kept_attention: ContextVar[_KeptAttention | None] = ContextVar("kept_attention", default=None)


def attending() -> AbstractContextManager[Any]:
    """Goes around a call of attention, so that a selective checkpoint can keep its result."""
    return _kept_attention.get() or nullcontext()


@contextmanager
def _in_layer(one: Pass | None, kept: _KeptAttention | None, is_replaying: bool) -> Iterator[None]:
    if kept:
        kept.is_replaying = is_replaying
    token = _kept_attention.set(kept)
    try:
        with inside(one):
            yield
    finally:
        _kept_attention.reset(token)


def _keep_on_device(tensor: Tensor) -> Callable[[], Tensor]:
    return tensor.detach().detach


class _Checkpoints:
    """Runs each layer of a model under a checkpoint. One that is computed again is put back into its own pass."""

    def __init__(self, offload: bool, keeps_attention: bool) -> None:
        self._offload = offload
        self._keeps_attention = keeps_attention
        self._last_layer: Callable[[], LayerCopies | None] = lambda: None

    def __call__(self, layer: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if not self._offload:
            return self._checkpointed(_keep_on_device, layer, *arguments, **options)
        copies = LayerCopies(self._last_layer())
        self._last_layer = weakref.ref(copies)
        with torch.autograd.graph.saved_tensors_hooks(copies.keep, lambda take: take()):
            output = self._checkpointed(copies.keep, layer, *arguments, **options)
        copies.release_layer_before()
        return output

    def _checkpointed(self, keep: Keep, layer: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        in_layer = partial(_in_layer, current_pass.get(), _KeptAttention(keep) if self._keeps_attention else None)

        def contexts() -> tuple[Any, Any]:
            return in_layer(is_replaying=False), in_layer(is_replaying=True)

        return checkpoint(layer, *arguments, use_reentrant=False, context_fn=contexts, **options)


def enable_checkpointing(model: Any, offload: bool = False, keeps_attention: bool = False) -> None:
    """Turns on gradient checkpointing. With `offload`, what it keeps waits in host memory."""
    internals.checkpoint_layers_with(model, _Checkpoints(offload, keeps_attention))
