"""RMS norms that keep their input alone, where the models' own keep fp32 copies and take three times as long."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.proving import agree, rounding_of
from ftlaunch.model import internals
from ftlaunch.model.sites import epsilon_of, is_rms_norm

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer


@Compilable
def normalized(x: Tensor, gain: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    inverse = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
    return wide.mul(inverse).mul_(gain).to(x.dtype), inverse


@Compilable
def normalized_backward(upstream: Tensor, x: Tensor, gain: Tensor, inverse: Tensor) -> Tensor:
    gradient = upstream.float().mul(gain)
    wide = x.float()
    along = (gradient * wide).mean(-1, keepdim=True).mul_(inverse.square())
    return gradient.addcmul_(wide, along, value=-1).mul_(inverse).to(x.dtype)


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        output, inverse = normalized(x, gain, epsilon)
        ctx.save_for_backward(x, gain, inverse)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, gain, inverse = ctx.saved_tensors
        to_gain = (x * inverse).mul_(upstream).sum_to_size(gain.shape) if ctx.needs_input_grad[1] else None
        return normalized_backward(upstream, x, gain, inverse), to_gain, None


def fuse_norms(scorer: "Scorer") -> list[bool]:
    """Fuses the RMS norms that give their own output and gradients on a sample."""
    verdicts = []
    for norm in internals.gathered_modules(scorer.model):
        fused = proven_norm(norm)
        if fused is not None:
            verdicts.append(bool(fused))
        if fused:
            norm.forward = fused
    return verdicts


@torch.enable_grad()
def proven_norm(norm: Any) -> Callable[[Tensor], Any] | Literal[False] | None:
    """Returns a module's fused form; False if none gives its own result, and None if it is no RMS norm."""
    if not is_rms_norm(norm):
        return None
    weight = norm.weight
    epsilon = epsilon_of(norm)
    # The second row is small enough for epsilon to count. Gemma's weights are offsets from 1.
    x = torch.outer(torch.tensor([1, epsilon**0.5]), torch.linspace(-1, 3, len(weight))).to(weight.device, weight.dtype)
    plain = partial(norm.forward, x.requires_grad_())
    for offset in (0, 1) if plain().dtype == x.dtype else ():
        fused = partial(_fused_norm, norm, offset, epsilon)
        if agree(partial(fused, x), plain, (x, weight), rounding_of(x.dtype)):
            return fused
    return False


def _fused_norm(norm: Any, offset: int, epsilon: float, x: Tensor) -> Any:
    gain = norm.weight.float() + offset if offset else norm.weight
    if x.is_cuda and x.dtype == gain.dtype:  # Only there does torch have one kernel for it.
        with torch.autocast("cuda", enabled=False):  # It would give the kernel an fp32 copy, and keep that.
            return torch.nn.functional.rms_norm(x, gain.shape, gain, epsilon)
    if not torch.is_grad_enabled():  # In sampling, autograd's bookkeeping would cost more than the norm.
        return normalized(x, gain, epsilon)[0]
    return _RmsNorm.apply(x, gain, epsilon)  # type: ignore[no-untyped-call]


def epsilon_of_plain_norm(norm: Any) -> float | None:
    """Returns the epsilon of a fused norm whose gain is its frozen weight; None for any other."""
    if getattr(norm.forward, "func", None) is not _fused_norm or norm.weight.requires_grad:
        return None
    _, offset, epsilon = norm.forward.args
    return None if offset else float(epsilon)
