"""The embedding and the head where an adapter trains some tokens' rows, without peft's copy of the whole table."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor

from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model.internals import is_plain_linear

PROVEN_TOKENS = 16


@dataclass(frozen=True)
class TokenRows:
    """The rows that replace some of a table's."""

    ids: Tensor
    values: Tensor


def base_of_head(head: Any) -> Any:
    """Returns the linear layer inside peft's wrapper for token rows; any other head as it is."""
    return head.token_adapter.base_layer if hasattr(head, "token_adapter") else head


def rows_of_head(head: Any) -> TokenRows | None:
    """Returns the rows that replace some of this head's, while the adapter is at work."""
    return _rows_of(head.token_adapter) if hasattr(head, "token_adapter") else None


def head_logits(head: Any, hidden: Tensor) -> Tensor:
    """Returns a head's logits without its hooks, in the same way inside a pass and in a recomputation after it."""
    rows = rows_of_head(head)
    logits: Tensor = _logits(base_of_head(head), rows, hidden) if rows else head.forward(hidden)
    return logits


def _rows_of(layer: Any) -> TokenRows | None:
    if layer.disable_adapters or layer.merged:
        return None
    values = layer.trainable_tokens_delta["default"]
    if "row_ids" not in vars(layer):  # Uploaded once: a copy from a list waits for the device.
        layer.row_ids = torch.tensor(layer.token_indices["default"], device=values.device)
    return TokenRows(layer.row_ids, values)


def use_token_rows(model: Any) -> list[bool]:
    """Gives each of peft's layers for token rows a lean form, if that has the layer's output and gradients."""
    verdicts = []
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer) and (rows := _rows_of(layer)):
            base = layer.base_layer
            if is_plain_linear(base):
                lean = partial(_logits, base)
                x = sample_like(base.weight, 2, base.in_features)
            else:
                lean = partial(_embedded, layer, *_slots(layer))
                x = torch.cat([rows.ids[:PROVEN_TOKENS], torch.arange(PROVEN_TOKENS).to(rows.ids)])
            own = rows.values.data
            rows.values.data = sample_like(own, *own.shape)  # New rows equal the table's, which would hide a fault.
            rounding = rounding_of(base.weight.dtype)
            verdicts.append(agree(partial(lean, rows, x), partial(layer.forward, x), [rows.values], rounding))
            rows.values.data = own
            if verdicts[-1]:
                layer.forward = partial(_in_our_passes, layer, lean)
    return verdicts


def _in_our_passes(layer: Any, lean: Any, x: Tensor) -> Any:
    rows = _rows_of(layer) if current_pass.get() else None
    return lean(rows, x) if rows else type(layer).forward(layer, x)


def _slots(layer: Any) -> tuple[Tensor, int | None]:
    """Returns each token's place among the trained rows, or -1; and the pad token's, whose row gets no gradient."""
    ids = layer.token_indices["default"]
    base = layer.base_layer
    slots = torch.full((len(base.weight),), -1)
    slots[ids] = torch.arange(len(ids))
    return slots.to(base.weight.device), ids.index(base.padding_idx) if base.padding_idx in ids else None


def _embedded(layer: Any, slots: Tensor, pad_slot: int | None, rows: TokenRows, tokens: Tensor) -> Tensor:
    frozen = layer.base_layer(tokens)
    places = slots[tokens]
    trained = torch.nn.functional.embedding(places.clamp(min=0), rows.values.to(frozen.dtype), pad_slot)
    if (scale := layer._get_embed_scale()) is not None:
        trained = trained * scale.to(trained.dtype)
    return torch.where(places[..., None] >= 0, trained, frozen)


def _logits(head: Any, rows: TokenRows, hidden: Tensor) -> Tensor:
    logits: Tensor = head(hidden)
    bias = None if head.bias is None else head.bias[rows.ids]
    return logits.index_copy(-1, rows.ids, torch.nn.functional.linear(hidden, rows.values.to(head.weight.dtype), bias))
