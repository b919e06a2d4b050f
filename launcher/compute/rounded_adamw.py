"""AdamW for weights and state in bf16, with stochastic rounding.

Most updates are smaller than half a step of bf16, and rounding to the nearest value would drop them. Here each result
is computed in fp32, and random bits are added to the half that is cut off. That keeps every update on average.

The bits are a window into one fixed table. Where it begins follows from the seed, the weight and the step, so a restart
draws the same bits, and so do all ranks.
"""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ftlaunch.compute.compiling import Compilable
from ftlaunch.compute.limits import UPDATE_CHUNK
from ftlaunch.compute.passes import upload
from ftlaunch.compute.proving import sample_like
from ftlaunch.data.selection import mixed
from ftlaunch.model.tensors import local

WINDOWS = 2**17
WINDOW_STEP = 8
"""Windows begin at multiples of 16 bytes, as compiled kernels expect."""
HALF_BITS = 2**16


@cache
def _noise(size: int, device: torch.device) -> Tensor:
    """Returns a table with windows of this size. Among its windows, each place has every 16-bit value equally often."""
    dice = np.random.RandomState(0)
    columns = [dice.permutation(WINDOWS) % HALF_BITS - HALF_BITS // 2 for _ in range(WINDOW_STEP)]
    period = np.stack(columns, 1).astype(np.int16).ravel()
    return torch.from_numpy(np.resize(period, len(period) + size)).to(device)


def _store(target: Tensor, exact: Tensor, noise: Tensor) -> None:
    """Writes fp32 values to `target`, and spoils them. `noise` holds signed 16-bit numbers."""
    if target.dtype == torch.bfloat16:
        bits = exact.view(torch.int32).add_(noise).add_(HALF_BITS // 2)
        exact = bits.bitwise_and_(bits.new_full((), -HALF_BITS)).view(torch.float32)
    target.copy_(exact)


@Compilable
def _update(
    weight: Tensor, gradient: Tensor, mean: Tensor, square: Tensor, factors: Tensor, *noises: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Updates a chunk of a weight and its two moments in place. `factors` are those of `_factors`."""
    mean_share, square_share, correction, epsilon, step_size, decay = factors.unbind()
    wide = gradient.float()
    new_mean = mean.float().lerp_(wide, mean_share)
    new_square = square.float().lerp_(wide.square(), square_share)
    direction = new_mean / new_square.sqrt().mul_(correction).add_(epsilon)
    new_weight = weight.float().mul_(decay).sub_(direction.mul_(step_size))
    _store(weight, new_weight, noises[0])
    _store(mean, new_mean, noises[1])
    _store(square, new_square, noises[2])
    return weight, mean, square


def _factors(group: dict[str, Any], step: int, device: torch.device) -> Tensor:
    first, second = group["betas"]
    correction = (1 - second**step) ** -0.5
    step_size = group["lr"] / (1 - first**step)
    decay = 1 - group["lr"] * group["weight_decay"]
    values = np.array([1 - first, 1 - second, correction, group["eps"], step_size, decay], dtype=np.float32)
    return upload(values, device)


class RoundedAdamW(torch.optim.Optimizer):
    """torch's AdamW, with each moment in its weight's type. Weights in fp32 are updated without rounding."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        seed: int,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})
        self._seed = seed

    @torch.no_grad()
    def step(self, closure: Callable[[], float] | None = None) -> None:  # type: ignore[override]
        assert closure is None
        weights = [(number, weight) for number, group in enumerate(self.param_groups) for weight in group["params"]]
        largest = min(UPDATE_CHUNK, max(local(weight).numel() for _, weight in weights))
        factors = cache(lambda group, step, device: _factors(self.param_groups[group], step, device))
        for number, (group, weight) in enumerate(weights):
            if weight.grad is None:
                continue
            state = self.state[weight]
            if not state:
                state |= {"step": 0, "exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            state["step"] += 1
            own = [local(each) for each in (weight, weight.grad, state["exp_avg"], state["exp_avg_sq"])]
            device = own[0].device
            key = int(np.random.SeedSequence([self._seed, number, state["step"]]).generate_state(1, np.uint64)[0])
            _update_in_chunks(own, factors(group, state["step"], device), _noise(largest, device), key)


def _update_in_chunks(tensors: list[Tensor], factors: Tensor, noise: Tensor, key: int) -> None:
    dense = [each.contiguous() for each in tensors]
    chunks = list(zip(*(each.view(-1).split(UPDATE_CHUNK) for each in dense), strict=True))
    draws = mixed(np.uint64(key) + np.arange(3 * len(chunks), dtype=np.uint64))
    starts = (draws % np.uint64(WINDOWS) * np.uint64(WINDOW_STEP)).reshape(-1, 3).tolist()
    for chunk, own_starts in zip(chunks, starts, strict=True):
        _update(*chunk, factors, *(noise[start : start + len(chunk[0])] for start in own_starts))
    for tensor, updated in zip(tensors, dense, strict=True):
        if updated is not tensor:  # It is stored transposed.
            tensor.copy_(updated)


def sample_update(device: torch.device) -> None:
    """Updates a sample, so that `compile_kernels` can compile and prove the update."""
    weight = sample_like(torch.empty(0, dtype=torch.bfloat16, device=device), 2**16 + 8)
    weight.grad = sample_like(weight, len(weight), seed=1)
    RoundedAdamW([weight], lr=0.5, betas=(0.9, 0.999), eps=1e-8, seed=0).step()
