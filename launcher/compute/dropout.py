"""Dropout on an adapter's input whose masks are looked up, not drawn and kept.

A token's mask is a window into one long random mask. Where the window begins follows from the step's seed, the layer's
name, and the example's tokens up to that one. So it does not depend on the micro-batch or the rank, and examples can
still share their beginning.
"""

import zlib
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from peft.tuners.lora import LoraLayer
from torch import Tensor

from ftlaunch.compute.passes import current_pass
from ftlaunch.data.selection import mixed

WINDOWS = 2**16
"""How many masks there are. So few stay in a CPU's cache."""


class SeededDropout(torch.nn.Dropout):
    def __init__(self, p: float, name: str) -> None:
        super().__init__(p)
        self._shift = zlib.crc32(name.encode()) % WINDOWS

    @property
    def is_active(self) -> bool:
        return self.training and self.p > 0

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_active:
            return input
        make_mask = self.mask_maker(input.shape[:-1].numel(), input.shape[-1], input.dtype, input.device)
        return input * make_mask(slice(None)).view(input.shape) / (1 - self.p)

    def mask_maker(
        self, tokens: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> Callable[[slice], Tensor]:
        """Returns a function that makes rows of one (tokens, width) of ones and zeros, the same at each call."""
        now = current_pass.get()
        offsets = now.mask_offsets.get(tokens) if now else None
        if offsets is None:  # These are not the pass's tokens: an encoder's, an expert's or an image's.
            offsets = torch.randint(WINDOWS, (tokens,), device=device)
        windows = _long_mask(self.p, width, dtype, device)[self._shift :].unfold(0, width, 1)
        return lambda rows: windows.index_select(0, offsets[rows].to(windows.device))


@lru_cache(maxsize=64)
def _long_mask(p: float, width: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    kept = np.random.RandomState(0).permutation(WINDOWS) >= round(p * WINDOWS)
    return torch.from_numpy(np.resize(kept, 2 * WINDOWS + width)).to(device, dtype)


def mask_offsets(tokens: NDArray[np.int64], seed: int) -> NDArray[np.int64]:
    placed = (tokens + (np.arange(1, len(tokens) + 1) << 32)).astype(np.uint64)
    return (mixed(mixed(placed).cumsum() + np.uint64(seed)) % np.uint64(WINDOWS)).astype(np.int64)


def seed_dropout(model: Any) -> bool:
    """Replaces the dropout of peft's layers, and says whether there was any."""
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)}
    found = False
    for name, layer in layers.items():
        if isinstance(own := getattr(layer.lora_dropout, "default", None), torch.nn.Dropout):
            layer.lora_dropout["default"] = SeededDropout(own.p, name).train(own.training)
            found = True
    return found
