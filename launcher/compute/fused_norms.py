"""Frozen RMS norms as one pass, in plain torch."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor


class _RmsNorm(torch.autograd.Function):
    """Keeps its input alone, where the models' own norms keep an fp32 copy and take three times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        wide = x.to(torch.float32, copy=True)
        length = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
        inverse = length.square_().div_(x.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(x, gain, inverse)
        return wide.mul_(inverse).mul_(gain).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        x, gain, inverse = ctx.saved_tensors
        gradient, wide = upstream.to(torch.float32, copy=True).mul_(gain), x.float()
        along = (gradient * wide).mean(-1, keepdim=True).mul_(inverse.square())
        return gradient.addcmul_(wide, along, value=-1).mul_(inverse), None, None


@torch.no_grad()
def fuse_norms(model: torch.nn.Module) -> int:
    """Fuses the frozen RMS norms that give the fused result on a sample, and says how many."""
    fused = 0
    for norm in model.modules():
        weight: Any = getattr(norm, "weight", None)
        epsilon = getattr(norm, "variance_epsilon", getattr(norm, "eps", None))
        is_candidate = type(norm).__name__.endswith("RMSNorm") and len(inspect.signature(norm.forward).parameters) == 1
        # A weight that is only a buffer may be a placeholder, of any size.
        is_frozen_gain = isinstance(weight, torch.nn.Parameter) and weight.ndim == 1 and not weight.requires_grad
        if not (is_candidate and is_frozen_gain) or epsilon is None:
            continue
        # The second row is small enough for epsilon to count.
        sample = torch.outer(torch.tensor([1, epsilon**0.5]), torch.linspace(-1, 3, len(weight))).to(weight)
        expected = norm(sample)
        for gain in (weight.float(), weight.float() + 1):  # Gemma's weights are offsets from 1.
            forward = functools.partial(_fused_norm, gain=gain, epsilon=epsilon)
            rounding = 4 * torch.finfo(weight.dtype).eps
            if expected.dtype == weight.dtype and torch.allclose(forward(sample), expected, rounding, 1e-6):
                norm.forward, fused = forward, fused + 1
                break
    return fused


def _fused_norm(x: Tensor, gain: Tensor, epsilon: float) -> Tensor:
    output: Tensor = _RmsNorm.apply(x, gain, epsilon)  # type: ignore[no-untyped-call]
    return output
