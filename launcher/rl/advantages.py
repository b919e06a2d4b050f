"""GRPO's advantages: by how much each episode beats the others of its prompt. They equal trl's."""

from dataclasses import dataclass

import torch
from torch import Tensor

EPSILON = 1e-4
"""Is added to a standard deviation before dividing by it."""


@dataclass(frozen=True)
class Advantages:
    """Each is (episodes,)."""

    values: Tensor
    """0 for an episode that no reward has scored."""
    totals: Tensor
    """The weighted sums of the rewards; NaN for such an episode."""
    spreads: Tensor
    """The standard deviation by which each was, or would have been, scaled."""


def compute_advantages(
    rewards: Tensor, weights: Tensor, group_size: int, scale: str = "group", aggregation: str = "sum_then_normalize"
) -> Advantages:
    """Compares the episodes of a global batch.

    Args:
        rewards: (episodes, rewards), with NaN where a reward does not apply. A prompt's episodes follow each other.
        weights: (rewards,).
        group_size: The episodes of each prompt.
        scale: Divides by the standard deviation of the `group`, of the `batch`, or by `none`.
        aggregation: With `normalize_then_sum`, each reward is standardized within its group first, as in GDPO.
    """
    totals = _weighted_sum(rewards, weights, like=rewards)
    if aggregation == "normalize_then_sum":
        groups = rewards.unflatten(0, (-1, group_size))
        standardized = (groups - groups.nanmean(1, keepdim=True)) / (nanstd(groups, 1) + EPSILON)
        summed = _weighted_sum(standardized.flatten(0, 1), weights, like=rewards)
        spreads = nanstd(summed, 0).expand_as(summed)
        values = (summed - summed.nanmean()) / (spreads + EPSILON)
        return Advantages(values.nan_to_num(0.0), totals, spreads)

    groups = totals.view(-1, group_size)
    values = (groups - groups.nanmean(1, keepdim=True)).flatten()
    spreads = (nanstd(totals, 0) if scale == "batch" else nanstd(groups, 1)).expand_as(groups).flatten()
    if scale != "none":
        values = values / (spreads + EPSILON)
    return Advantages(values.nan_to_num(0.0), totals, spreads)


def nanstd(values: Tensor, dim: int) -> Tensor:
    """Returns the sample standard deviation along `dim`, which is kept. It skips NaN, and is NaN for one value."""
    count = values.isnan().logical_not().sum(dim, keepdim=True)
    variance = (values - values.nanmean(dim, keepdim=True)).square().nanmean(dim, keepdim=True)
    return (variance * (count / (count - 1))).sqrt()


def _weighted_sum(rewards: Tensor, weights: Tensor, like: Tensor) -> Tensor:
    """Sums each episode's rewards. The sum is NaN where the episode has none in `like`."""
    return (rewards * weights).nansum(1).masked_fill(like.isnan().all(1), torch.nan)
