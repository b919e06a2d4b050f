"""What one launch computes and moves, and the time that it is charged for that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ftlaunch.hardware.catalog import CARDS, Card

H100_FLOPS = 798e12
H100_BYTES_PER_SECOND = 3.0e12
"""What an H100 reaches. Other cards are given the same shares of their data sheets."""
OPERATOR_SECONDS = 10e-6
TRITON_SECONDS = 40e-6
"""The host's time for an operator of torch, and for a Triton or compiled kernel. Both are assumed."""
WIDEST_ADAPTER = 256
"""A product with a side of at most this size is an adapter's or a router's."""
BACKWARD_ATTENTION = 2.5

LARGE = "large products"
ATTENTION = "attention"
NARROW = "narrow products"
OTHER = "other"

PRODUCTS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "_grouped_mm"}
GATHERS = {"embedding", "index_select", "index", "gather"}
SCATTERS = {"scatter_", "scatter_add_", "index_copy_", "index_fill_", "index_put_", "index_add_"}
OVERWRITING = {"copy_", "fill_", "zero_", "normal_", "_foreach_copy_", "_foreach_zero_"}
UPDATED_IN_PLACE = {"_triton_rope": 2, "_swiglu_backward_kernel": 2, "_backward_kernel": 1}
"""Triton kernels of Liger and trl that write back so many of their largest arguments."""
EXPERT_MATRICES = {
    "_fused_up_proj_swiglu_kernel": 2,
    "_fused_down_proj_kernel": 1,
    "_moe_bwd_down_proj_kernel": 1,
    "_moe_bwd_dW2_kernel": 1,
    "_moe_bwd_dX_expanded_kernel": 2,
    "_moe_bwd_dW1_kernel": 2,
}
"""Liger's kernels for experts, and how many of an expert's three matrices each multiplies."""


@dataclass(frozen=True)
class Launch:
    name: str
    kind: str
    flops: float
    bytes: float
    host_seconds: float = OPERATOR_SECONDS
    is_fp32: bool = False

    def seconds(self, card: Card) -> float:
        """The greatest of its arithmetic, its memory traffic and the host's time."""
        h100 = CARDS["h100"]
        flops = H100_FLOPS * (card.fp32_tflops if self.is_fp32 else card.tflops) / h100.tflops
        bandwidth = H100_BYTES_PER_SECOND * card.memory_gb_per_second / h100.memory_gb_per_second
        return max(self.flops / flops, self.bytes / bandwidth, self.host_seconds)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def size_of(*values: Any) -> int:
    """Counts the bytes of the tensors among these values. A broadcast dimension is read once."""
    return sum(
        each.element_size() * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors_in(values)
        if each.is_cuda
    )


def operator_launch(name: str, given: dict[str, Any], written: list[str], results: Any, example_tokens: int) -> Launch:
    """Describes a call of one of torch's operators. `given` are its arguments by name, and `written` names some."""
    made = size_of([given[each] for each in written] if written else results)
    unread = set(written) if name in OVERWRITING or given.get("beta") == 0 else {"out"}
    if name.endswith("_backward") and written:
        unread = set(written)
    if name.endswith("_like") or name.startswith("new_"):
        unread = {"self"}
    if name == "_fused_adamw_":
        made -= size_of(given["grads"])
    read = size_of([value for key, value in given.items() if key not in unread])
    if name in GATHERS:
        read = made
    if name in SCATTERS:
        made = read = size_of([value for key, value in given.items() if key != "self"])
    if name in PRODUCTS:
        left, right = [each for key, each in given.items() if isinstance(each, Tensor) and key not in ("out", "offs")][
            -2:
        ]
        sides = left.shape[-2], left.shape[-1], right.shape[-1]
        batch = len(left) if left.ndim == 3 else 1
        kind = LARGE if min(sides) > WIDEST_ADAPTER else NARROW
        return Launch(name, kind, 2 * batch * math.prod(sides), read + made, is_fp32=left.dtype == torch.float32)
    if name == "gemm_4bit":
        return Launch(name, LARGE, 2 * given["A"].numel() * given["shapeB"][0], read + made)
    if "query" in given:
        keys = given.get("max_k", example_tokens)
        seen = keys - given.get("max_q", keys) / 2  # by a causal query, on average
        flops = 4 * given["query"].numel() * seen * (BACKWARD_ATTENTION if "backward" in name else 1)
        return Launch(name, ATTENTION, flops, read + made)
    return Launch(name, OTHER, 0, read + made)


def triton_launch(name: str, given: dict[str, Any]) -> Launch:
    """Describes a Triton kernel, which reads or writes each of its tensors once."""
    sizes = sorted(map(size_of, tensors_in(given.values())), reverse=True)
    moved = sum(sizes) + sum(sizes[: UPDATED_IN_PLACE.get(name, 0)])
    if name in EXPERT_MATRICES:
        rows = len(given["x_gather_idx_ptr" if "x_gather_idx_ptr" in given else next(iter(given))])
        flops = 2 * rows * given["H_dim"] * given["I_dim"] * EXPERT_MATRICES[name]
        return Launch(name, LARGE, flops, moved, TRITON_SECONDS)
    return Launch(name, OTHER, 0, moved, TRITON_SECONDS)
