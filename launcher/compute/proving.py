"""What the kernels' proofs share: samples, and the comparison of outputs and gradients with the plain computation."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def sample_like(like: Tensor, *size: int, seed: int = 0) -> Tensor:
    """Random values that leave the run's own random state alone."""
    return torch.randn(size, generator=torch.Generator().manual_seed(seed)).to(like.device, like.dtype)


def rounding_of(dtype: torch.dtype) -> float:
    return max(1e-4, 4 * torch.finfo(dtype).eps)


def is_close(found: Tensor, wanted: Tensor, rounding: float) -> bool:
    if found.shape != wanted.shape:
        return False
    return bool(torch.dist(found.float(), wanted.float()) <= rounding * wanted.float().norm())


@torch.enable_grad()
def agree(fast: Callable[[], Tensor], plain: Callable[[], Tensor], inputs: Sequence[Tensor], rounding: float) -> bool:
    """Whether the outputs agree, and the gradients of those `inputs` that take one."""
    leaves = [each for each in inputs if each.requires_grad]

    def results(forward: Callable[[], Tensor]) -> tuple[Tensor, ...]:
        output = forward()
        return output.detach(), *torch.autograd.grad(output, leaves, sample_like(output, *output.shape, seed=1))

    with torch.autocast(leaves[0].device.type, enabled=False):
        return all(is_close(*pair, rounding) for pair in zip(results(fast), results(plain), strict=True))
