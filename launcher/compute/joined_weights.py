"""Lays the weights of layers that share an input side by side in memory, so that one product serves them all."""

from collections.abc import Sequence
from itertools import pairwise

import torch


def joined_weights(weights: Sequence[torch.Tensor]) -> torch.Tensor:
    """Returns frozen matrices of one width as one matrix, one below the other. Each becomes a view of it."""
    first = weights[0]
    rows = [len(weight) for weight in weights]
    storages = {weight.untyped_storage().data_ptr() for weight in weights}
    follow = all(one.data_ptr() + one.nbytes == following.data_ptr() for one, following in pairwise(weights))
    if len(storages) == 1 and follow and all(weight.is_contiguous() for weight in weights):
        return first.detach().as_strided((sum(rows), first.shape[1]), (first.shape[1], 1))
    joined = torch.cat([weight.detach() for weight in weights])
    for weight, part in zip(weights, joined.split(rows), strict=True):
        weight.data = part
    return joined
