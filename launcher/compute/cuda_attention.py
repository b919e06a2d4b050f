"""Keeps SDPA on CUDA's two lean kernels, FlashAttention and the memory-efficient one."""

from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import repeat_kv, sdpa_attention_forward, use_gqa_in_sdpa


def use_lean_attention() -> None:
    """Makes every model in this process attend with `lean_sdpa`."""
    # From the H100 on, torch prefers cuDNN, which builds a plan for each new shape. Nearly every pass has one.
    cuda.enable_cudnn_sdp(False)
    AttentionInterface.register("sdpa", lean_sdpa)


def lean_sdpa(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, *others: Any, **options: Any
) -> tuple[Tensor, None]:
    """Calls SDPA, repeating grouped keys where no lean kernel takes them and torch would hold all attention scores."""
    groups = query.shape[1] // key.shape[1]
    is_grouped = query.is_cuda and groups > 1 and use_gqa_in_sdpa(attention_mask, key, value)
    if is_grouped and not _takes_grouped_keys(query, key, value, options.get("dropout", 0.0)):
        key = repeat_kv(key, groups)
        value = repeat_kv(value, groups)
    result: tuple[Tensor, None] = sdpa_attention_forward(module, query, key, value, attention_mask, *others, **options)
    return result


def _takes_grouped_keys(query: Tensor, key: Tensor, value: Tensor, dropout: float) -> bool:
    """Asks torch whether a lean kernel takes these keys: that depends on the GPU, the precision and torch's build."""
    if torch.is_autocast_enabled("cuda"):
        query, key, value = (states.to(torch.get_autocast_dtype("cuda")) for states in (query, key, value))
    call = cuda.SDPAParams(query, key, value, None, dropout, query.shape[2] == key.shape[2], True)
    return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)
