"""What a model's layers may know of the forward pass that they are in."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ftlaunch.compute.context_parallel import RowPart


@dataclass(frozen=True)
class Pass:
    is_packed: bool = False
    tokens: int = 0
    needed: Tensor | None = None
    """The places whose final state is read, if the last layer is to compute no others."""
    mask_offsets: Mapping[int, Tensor] = field(default_factory=dict)
    """Each token's dropout mask, by the number of tokens that a layer gets: all, or the needed ones."""
    tile_tokens: int = 0
    """How many tokens a feed-forward block takes at a time; 0 for all."""
    part: RowPart | None = None
    """Under context parallelism, the part of the packed row that this rank computes."""


current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)


@contextmanager
def inside(one: Pass | None) -> Iterator[None]:
    token = current_pass.set(one)
    try:
        yield
    finally:
        current_pass.reset(token)


def upload(values: NDArray[np.number], device: torch.device) -> Tensor:
    """Copies to the device without waiting for it, so that the host packs one pass while the GPU computes another."""
    tensor = torch.from_numpy(np.ascontiguousarray(values))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type in which a matrix product with this tensor is computed."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
