"""Attention over a packed row, in which no example sees another.

A CPU gives each block of queries its own keys, and a GPU with FlashAttention takes the examples at their own lengths.
Anything else gathers them side by side, padded.
"""

import inspect
import logging
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface

from ftlaunch.compute.block_attention import block_attention, one_token_attention
from ftlaunch.compute.checkpointing import attending
from ftlaunch.compute.cuda_attention import lean_sdpa
from ftlaunch.compute.packing import Packing, Spans
from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model.describe import layer_configs

ATTENTION = "ftlaunch_sdpa"
WIDEST_FLASH_HEAD = 256
TAKES_GROUPED_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters  # from torch 2.13
log = logging.getLogger(__name__)


def _attend(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> tuple[Tensor, None]:
    packing: Packing | None = options.pop("packing", None)
    if packing is None:
        is_sampling = query.is_cpu and query.shape[2] == 1 and not options.get("dropout")
        if is_sampling and (mask is None or mask.dtype == torch.bool):
            return one_token_attention(query, key, value, mask, _scale(query, options)), None
        return lean_sdpa(module, query, key, value, mask, **options)
    states = query.squeeze(0), key.squeeze(0), value.squeeze(0)
    attention = partial(_over_row, module, packing, options)
    now = current_pass.get()
    if now and now.part:
        return now.part.attend(attention, *states)[None], None
    return attention(*states)[None], None


def _scale(query: Tensor, options: Any) -> float:
    return float(options.get("scaling") or query.shape[-1] ** -0.5)


def _over_row(module: Any, packing: Packing, options: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """From (heads, tokens, width), with fewer heads for grouped keys, to (tokens, heads, width)."""
    scale = _scale(query, options)
    window = options.get("sliding_window")
    if packing.attention == "blocks" and not options.get("dropout"):
        return block_attention(query, key, value, packing.blocks(window), scale)
    with attending():
        if packing.attention == "varlen" and not options.get("dropout") and _suits_flash(query, value):
            return _varlen(query, key, value, packing, window, scale)
        # SDPA's wrapper reads these two of a module. A rank's share of the heads may have smaller groups.
        is_causal = getattr(module, "is_causal", True)
        heads = SimpleNamespace(num_key_value_groups=len(query) // len(key), is_causal=is_causal)
        return _side_by_side(heads, query, key, value, packing, options)


def _suits_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    return value.element_size() == 2 and width == value.shape[-1] <= WIDEST_FLASH_HEAD and width % 8 == 0


@cache
def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _varlen(query: Tensor, key: Tensor, value: Tensor, packing: Packing, window: int | None, scale: float) -> Tensor:
    """FlashAttention aligns its causal mask at the end, so queries that follow a shared beginning see all of it."""
    calls = packing.spans(_multiprocessors(query.device) / len(query))
    groups = len(query) // len(key)
    query, key, value = (each.transpose(0, 1).to(value.dtype) for each in (query, key, value))
    if packing.key_places is not None:
        places = packing.key_places.to(key.device)  # Under device_map, later layers are on other GPUs.
        key = key.index_select(0, places)
        value = value.index_select(0, places)
    options: dict[str, Any] = {"enable_gqa": True} if TAKES_GROUPED_KEYS else {}
    if not TAKES_GROUPED_KEYS:
        key, value = (each[:, :, None].expand(-1, -1, groups, -1).flatten(1, 2) for each in (key, value))
    options |= {"scale": scale, "window_size": ((window or 0) - 1, 0)}

    def attend(spans: Spans, *states: Tensor) -> Any:
        edges = spans.query_edges.to(key.device), spans.key_edges.to(key.device)
        return varlen_attn(states[0], states[1], states[2], *edges, spans.most_queries, spans.most_keys, **options)

    if len(calls) == 1:
        return torch.as_tensor(attend(calls[0], query, key, value))
    parts = zip(calls, query.split([spans.queries for spans in calls]), strict=True)
    return torch.cat([attend(spans, part, key[spans.keys], value[spans.keys]) for spans, part in parts])


def _side_by_side(module: Any, query: Tensor, key: Tensor, value: Tensor, packing: Packing, options: Any) -> Tensor:
    longest = max(map(len, packing.places))
    window = options.get("sliding_window")
    mask = None
    if window and longest > window:
        mask = torch.ones(1, 1, longest, longest, dtype=torch.bool, device=query.device).tril().triu(1 - window)
    if len(packing.places) == 1:
        return lean_sdpa(module, query[None], key[None], value[None], mask, **options)[0].squeeze(0)
    gather, scatter = (each.to(query.device) for each in packing.side_by_side)

    def padded(states: Tensor) -> Tensor:
        # The filler after a short example needs no mask: attention is causal, and its output is dropped.
        rows = states.transpose(0, 1).index_select(0, gather.flatten())
        return torch.unflatten(rows, 0, gather.shape).transpose(1, 2)

    output, _ = lean_sdpa(module, padded(query), padded(key), padded(value), mask, **options)
    return output.flatten(0, 1).index_select(0, scatter)


def attention_proves_itself(kind: str, text: Any, like: Tensor) -> bool:
    """Whether `blocks` or `varlen` gives plain attention's output and gradients, at each size in a text config."""
    sizes = set()
    for layer in layer_configs(text):
        heads = getattr(layer, "num_attention_heads", 1)
        key_heads = getattr(layer, "num_key_value_heads", None) or heads
        width = getattr(layer, "head_dim", None) or 64
        sizes.add((heads, key_heads, width))
    return all(_equals_plain_attention(kind, like, *size) for size in sorted(sizes))


def _equals_plain_attention(kind: str, like: Tensor, heads: int, key_heads: int, width: int) -> bool:
    packing = Packing([np.array(row) for row in ([1, 2, 3, 4, 5], [1, 2, 6], [7, 8, 9, 10])], like.device, kind)
    query, key, value = states = [
        sample_like(like, 1, count, len(packing.tokens), width, seed=seed).requires_grad_()
        for seed, count in enumerate((heads, key_heads, key_heads), start=2)
    ]

    def fast(window: int | None) -> Tensor:
        return _attend(None, query, key, value, None, packing=packing, sliding_window=window)[0]

    def plain(window: int | None) -> Tensor:
        sees = torch.zeros(len(packing.tokens), len(packing.tokens), dtype=torch.bool)
        for places in packing.places:
            for end, place in enumerate(places, start=1):
                sees[place, places[:end][-(window or end) :]] = True
        keys, values = (each.float().repeat_interleave(heads // key_heads, 1) for each in (key, value))
        scores = (query.float() @ keys.mT * width**-0.5).masked_fill(~sees.to(like.device), -torch.inf)
        return torch.matmul(scores.softmax(-1), values).transpose(1, 2).to(like.dtype)

    try:
        return all(agree(partial(fast, w), partial(plain, w), states, rounding_of(like.dtype)) for w in (None, 2))
    except (RuntimeError, NotImplementedError):  # This build of torch has no such kernel for this GPU.
        log.warning("%s attention failed", kind, exc_info=True)
        return False


def _mask(**options: Any) -> Any:
    """A packed pass needs none. A sliding window's would be the whole row, squared."""
    now = current_pass.get()
    return None if now and now.is_packed else AttentionMaskInterface()["sdpa"](**options)


AttentionInterface.register(ATTENTION, _attend)
AttentionMaskInterface.register(ATTENTION, _mask)
