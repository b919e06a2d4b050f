"""Rotary position embeddings in three passes over the states. The models' own take five, and more on the way back."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model.sites import ROTARY_FUNCTION, rotary_module

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer


@Compilable
def _rotated(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, is_backward: bool) -> tuple[Tensor, Tensor]:
    """Rotates (batch, heads, tokens, width). The backward pass is the transposed rotation."""
    half = cos.shape[-1] // 2
    first_sin, second_sin = reversed(sin.chunk(2, -1)) if is_backward else sin.chunk(2, -1)
    sign = -1 if is_backward else 1

    def rotated(x: Tensor) -> Tensor:
        output = x * cos
        output[..., :half].addcmul_(x[..., half:], first_sin, value=-sign)
        output[..., half:].addcmul_(x[..., :half], second_sin, value=sign)
        return output

    return rotated(query), rotated(key)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(cos, sin)
        return _rotated(query, key, cos, sin, False)

    @staticmethod
    def backward(ctx: Any, to_query: Tensor, to_key: Tensor) -> tuple[Any, ...]:
        return *_rotated(to_query, to_key, *ctx.saved_tensors, True), None, None


def _fused(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple(_Rotate.apply(query, key, cos[:, None], sin[:, None]))  # type: ignore[no-untyped-call]


def _in_our_passes(plain: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The function belongs to the model's module, so other models and other calls must find it unchanged."""
    if current_pass.get() and len(arguments) == 4 and not options:
        query, key, cos, _ = arguments
        if (query.ndim, cos.ndim) == (4, 3) and query.shape[-1] == key.shape[-1] == cos.shape[-1]:
            return plain(*arguments) if cos.requires_grad else _fused(*arguments)
    return plain(*arguments, **options)


def fuse_rotary(scorer: "Scorer") -> list[bool]:
    """Fuses the decoder's function if it has the common form."""
    module = rotary_module(scorer.model)
    if (plain := getattr(module, ROTARY_FUNCTION, None)) is None:
        return []
    if getattr(plain, "func", None) is _in_our_passes:
        return [True]
    like = torch.empty(0, dtype=scorer.model.dtype, device=scorer.device)
    query, key = (sample_like(like, 2, 3, 5, 8, seed=seed).requires_grad_() for seed in (2, 3))
    sample = query, key, sample_like(like, 2, 5, 8, seed=4), sample_like(like, 2, 5, 8, seed=5)
    try:
        fused, own = (lambda each=each: torch.cat(tuple(each(*sample))) for each in (_fused, plain))
        if not agree(fused, own, (query, key), rounding_of(like.dtype)):
            return []
    except (TypeError, ValueError, RuntimeError, IndexError):
        return []
    setattr(module, ROTARY_FUNCTION, partial(_in_our_passes, plain))
    return [True]
