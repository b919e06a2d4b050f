"""Attention that writes to and reads from a `SlotCache`, in place of the model's own.

The model's forward pass is given no cache of transformers'. Each of its layers hands its new queries, keys and values
to the pass that is under way.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from ftlaunch.common.patching import replaced
from ftlaunch.generation.slot_cache import SlotCache

ATTENTION = "ftlaunch_slots"
OTHER_SCORES = ("softcap", "s_aux", "position_bias")
"""Options with which a model changes attention's scores."""


class Pass(ABC):
    """One forward pass of the model.

    Attributes:
        memo: What the layers compute once for the whole pass.
    """

    def __init__(self) -> None:
        self.memo: dict[object, Tensor] = {}

    @abstractmethod
    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        """Takes (sequences, heads, tokens, width) of each, and returns (sequences, tokens, heads, width)."""

    @contextmanager
    def under_way(self) -> Iterator[None]:
        token = current_pass.set(self)
        try:
            yield
        finally:
            current_pass.reset(token)

    def logits(self, model: Any, tokens: Tensor, positions: Tensor) -> Tensor:
        """Runs the model on (sequences, tokens), and returns the last one's logits in fp32."""
        with self.under_way():
            output = model(input_ids=tokens, position_ids=positions, use_cache=False, logits_to_keep=1)
        logits: Tensor = output.logits[:, -1].float()
        return logits


current_pass: ContextVar[Pass] = ContextVar("generation_pass")


@dataclass(frozen=True)
class AttentionCall:
    module: Any
    query: Tensor
    key: Tensor
    value: Tensor
    scale: float
    window: int | None


class RecordingPass(Pass):
    """Attends to nothing, and notes what each layer has asked for."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[AttentionCall] = []

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        self.calls.append(AttentionCall(module, query, key, value, scale, window))
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1).transpose(1, 2).contiguous()


class SlotPass(Pass):
    """Adds tokens to some slots, and lets each see its slot up to its own position.

    Args:
        slots: (sequences, 1). They are the first slots, in order, if there is one token for each.
        positions: (sequences, tokens), where each token is written.
        length: How much of the slots is read.
    """

    def __init__(self, cache: SlotCache, slots: Tensor, positions: Tensor, length: int, is_decoding: bool) -> None:
        super().__init__()
        self._cache = cache
        self._slots = slots
        self._positions = positions
        self._length = length
        self._is_decoding = is_decoding
        self._layer = 0

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, scale: float, window: int | None
    ) -> Tensor:
        keys = self._cache.keys[self._layer]
        values = self._cache.values[self._layer]
        self._layer += 1
        keys.transpose(1, 2).index_put_((self._slots, self._positions), key.transpose(1, 2).to(keys.dtype))
        values.transpose(1, 2).index_put_((self._slots, self._positions), value.transpose(1, 2).to(keys.dtype))
        query = query.to(keys.dtype)
        groups = query.shape[1] // keys.shape[1]
        mask = self._mask(window)

        if self._is_decoding:
            # The heads that share a key head go as that head's queries, so no key is copied.
            grouped = query[:, :, 0].unflatten(1, (-1, groups))
            seen = [each[: len(query), :, : self._length] for each in (keys, values)]
            output = scaled_dot_product_attention(grouped, seen[0], seen[1], mask, scale=scale)
            return output.flatten(1, 2)[:, None]
        seen = [each[self._slots[:, 0], :, : self._length].repeat_interleave(groups, 1) for each in (keys, values)]
        return scaled_dot_product_attention(query, seen[0], seen[1], mask, scale=scale).transpose(1, 2).contiguous()

    def _mask(self, window: int | None) -> Tensor:
        """Returns (sequences, 1, tokens, length): 0 where a token sees a position, and minus infinity elsewhere."""
        if ("mask", window) not in self.memo:
            # Padding is written beyond `length`. It must see something all the same, or it would turn into NaN.
            own = self._positions.clamp(max=self._length - 1)[:, None, :, None]
            behind = own - torch.arange(self._length, device=own.device)
            is_hidden = (behind < 0) | (behind >= window) if window else behind < 0
            zeros = torch.zeros_like(is_hidden, dtype=self._cache.keys.dtype)
            self.memo["mask", window] = zeros.masked_fill_(is_hidden, -math.inf)
        return self.memo["mask", window]


@contextmanager
def attending_by_slots(model: Any) -> Iterator[None]:
    """Makes the model's text layers attend through the current `Pass`."""
    with replaced(model.config.get_text_config(), "_attn_implementation_internal", ATTENTION):
        yield


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    if mask is not None or any(options.get(name) is not None for name in OTHER_SCORES):
        raise TypeError("this model changes its attention's scores")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    return current_pass.get().attend(module, query, key, value, scale, options.get("sliding_window")), None


AttentionInterface.register(ATTENTION, _attend)  # With no mask registered under its name, transformers builds none.
