"""torch.compile for the kernels' token-wise arithmetic: a few small graphs, whatever the model and its depth."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from ftlaunch.compute.proving import is_close, rounding_of

T = TypeVar("T", bound=Tensor | tuple[Tensor, ...])
# Without `deterministic`, Inductor times several orders of a sum and takes the fastest.
OPTIONS: dict[str, Any] = {"deterministic": True, "compile_threads": 1}
log = logging.getLogger(__name__)


class Compilable(Generic[T]):
    """Decorates a function of tensors that runs without autograd."""

    def __init__(self, function: Callable[..., T]) -> None:
        self.eager = self.run = function
        _ALL.append(self)

    @property
    def is_compiled(self) -> bool:
        """Also true while it is being compiled."""
        return self.run is not self.eager

    def __call__(self, *arguments: Any) -> T:
        return self.run(*arguments)


_ALL: list[Compilable[Any]] = []


def compile_kernels(sample_pass: Callable[[], None]) -> list[bool]:
    """Compiles what a forward and backward pass calls, and keeps each function that gives its eager result there."""
    compiled = {each: torch.compile(each.eager, dynamic=True, fullgraph=True, options=OPTIONS) for each in _ALL}
    verdicts: dict[Compilable[Any], bool] = {}

    def prove(each: Compilable[Any], *arguments: Any) -> Any:
        copies = [value.clone() if isinstance(value, Tensor) else value for value in arguments]
        wanted = each.eager(*copies)
        if all(verdicts.values()):  # What stops one, such as a missing compiler, would slowly stop them all.
            verdicts[each] = _gives(partial(_detached, compiled[each], *arguments), wanted)
        return wanted

    try:
        for each in _ALL:
            each.run = partial(prove, each)
        sample_pass()
    finally:
        for each in _ALL:
            each.run = each.eager
    # A graph that was compiled later would depend on the batch that came first, which a restart changes.
    for each in filter(verdicts.get, _ALL):
        each.run = torch.compiler.set_stance("eager_on_recompile")(partial(_detached, compiled[each]))
    return list(verdicts.values())


def _detached(function: Callable[..., T], *arguments: Any) -> T:
    """Hides what differs between a forward and a backward pass, so that one graph serves both."""
    with torch.autocast(arguments[0].device.type, enabled=False):
        return function(*(value.detach() if isinstance(value, Tensor) else value for value in arguments))


def _gives(call: Callable[[], Any], wanted: Any) -> bool:
    try:
        found = call()
    except Exception:
        log.warning("torch.compile failed", exc_info=True)
        return False
    pairs = list(zip(found, wanted, strict=True)) if isinstance(wanted, tuple) else [(found, wanted)]
    rounding = max(rounding_of(each.dtype) for _, each in pairs)
    return all(is_close(*pair, rounding) for pair in pairs)
