"""Rounds fp32 weights to 16 bits without losing small updates.

Tuning often moves a weight by less than half a step of bf16. Rounding to the nearest value then gives the original
weight back, and the tuning is gone. Stochastic rounding keeps it on average.
"""

import torch
import xxhash

CHUNK = 2**22
"""So many numbers are rounded at once, which bounds the memory."""


def round_stochastically(weight: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Returns `weight` in `dtype`. Each number goes to one of its two neighbours, and more often to the nearer.

    `name` seeds the draws, so the same weights always give the same result. A number that `dtype` holds stays as it is.
    """
    if dtype in (weight.dtype, torch.float32):
        return weight.to(dtype)
    generator = torch.Generator().manual_seed(xxhash.xxh32_intdigest(name.encode()))
    rounded = torch.empty(weight.shape, dtype=dtype)
    for exact, target in zip(weight.reshape(-1).split(CHUNK), rounded.view(-1).split(CHUNK), strict=True):
        nearest = exact.to(dtype)
        error = exact.float() - nearest.float()
        other = torch.nextafter(nearest, (error.sign() * torch.inf).to(dtype))
        chance = error / (other.float() - nearest.float())
        draws = torch.rand(exact.shape, generator=generator)
        target.copy_(torch.where(draws < chance, other, nearest))  # Where the error is 0, the chance is NaN.
    return rounded
