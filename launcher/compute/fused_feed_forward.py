"""Gated feed-forward blocks as one operation, which keeps little for the backward pass.

It keeps `gate` and `up`, and makes `activation(gate) * up` again. A tiled block keeps only its input: it works on a
few thousand tokens at a time, and makes `gate` and `up` again too. So a long example takes it no more memory.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ftlaunch.compute.fused_lora import (
    input_dtype,
    is_decoding,
    is_fusible,
    projections_of,
    random_adapters,
    rounding_for,
)
from ftlaunch.compute.gated_blocks import INNER_TENSORS, GatedBlock, TritonGatedBlock, activation_of
from ftlaunch.compute.passes import current_pass
from ftlaunch.compute.products import TENSORS_PER_LAYER, Products, Projection
from ftlaunch.compute.proving import agree, sample_like
from ftlaunch.model import internals
from ftlaunch.model.sites import is_gated_block

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer

TRITON_SAMPLE_TOKENS = 150
"""Several of the kernels' blocks, and a part of one."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Call:
    """How one call of a block is computed."""

    block_type: type[GatedBlock]
    projections: list[Projection]
    """Gate, up and down."""
    kind: str
    width: int
    tile_tokens: int
    """0 for all tokens at once."""


class _FeedForward(torch.autograd.Function):
    """Saves what the backward pass needs, and leaves the work that only fills the output in `unfinished`.

    Gradient checkpointing ends a recomputation once all is saved. That is before this work, which so is done only once.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, call: _Call, unfinished: list[Callable[[Tensor], None]], *tensors: Any) -> Tensor:
        inner = Products.of_layers(call.projections[:2], tensors[:INNER_TENSORS])
        outer = Products.of_layers(call.projections[2:], tensors[INNER_TENSORS:])
        block = call.block_type(inner, outer, call.kind, call.width)
        inputs = x.flatten(0, -2).to(inner.dtype)
        states: list[Any] = []
        if call.tile_tokens:
            unfinished.append(partial(block.forward_in_tiles, inputs, call.tile_tokens))
        else:
            product, states = block.states(inputs)
            unfinished.append(partial(block.finish, product, states))
        ctx.save_for_backward(inputs, *inner.operands, *outer.operands, *states)
        ctx.call = call
        ctx.ends = len(inner.operands), len(inner.operands) + len(outer.operands)
        return inputs.new_empty(x.shape)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        inputs, *saved = ctx.saved_tensors
        call = ctx.call
        inner_end, outer_end = ctx.ends
        inner = Products(call.projections[:2], saved[:inner_end])
        outer = Products(call.projections[2:], saved[inner_end:outer_end])
        block = call.block_type(inner, outer, call.kind, call.width)
        to_x = inputs.new_empty(upstream.shape) if ctx.needs_input_grad[0] else None
        to_inputs = None if to_x is None else to_x.flatten(0, -2)
        to_output = upstream.flatten(0, -2)
        is_trained = ctx.needs_input_grad[3:]
        if call.tile_tokens:
            gradients = block.backward_in_tiles(to_output, inputs, call.tile_tokens, to_inputs, is_trained)
        else:
            gradients = block.backward(to_output, inputs, saved[outer_end:], to_inputs, is_trained)
        return to_x, None, None, *gradients


def _fused_block(block: Any, kind: str, block_type: type[GatedBlock], x: Tensor) -> Any:
    if x.ndim < 2 or not x.numel() or is_decoding(x):
        return type(block).forward(block, x)
    projections, tensors = projections_of(_layers_of(block), x)
    if block_type is TritonGatedBlock and not _suits_triton(projections, tensors):  # as for a reference pass
        block_type = GatedBlock
    now = current_pass.get()
    call = _Call(block_type, projections, kind, block.gate_proj.out_features, now.tile_tokens if now else 0)
    unfinished: list[Callable[[Tensor], None]] = []
    output = _FeedForward.apply(x, call, unfinished, *tensors)  # type: ignore[no-untyped-call]
    with torch.no_grad():
        unfinished.pop()(output.detach().flatten(0, -2))
    return output


def _layers_of(block: Any) -> list[Any]:
    return [block.gate_proj, block.up_proj, block.down_proj]


def _suits_triton(projections: list[Projection], tensors: list[Any]) -> bool:
    """Says whether all three layers are frozen, with adapters of one rank and scale, and without dropout."""
    weights, biases, own_as, _ = (tensors[place::TENSORS_PER_LAYER] for place in range(TENSORS_PER_LAYER))
    if any(a is None for a in own_as) or any(each is not None and each.requires_grad for each in weights + biases):
        return False
    are_alike = len({(len(a), each.scale) for a, each in zip(own_as, projections, strict=True)}) == 1
    return are_alike and not any(each.make_mask for each in projections)


def fuse_feed_forward(scorer: "Scorer") -> list[bool]:
    """Fuses the gated blocks that give their own output and gradients on a sample."""
    verdicts = []
    blocks: Any = internals.gathered_modules(scorer.model)
    for block in filter(is_gated_block, blocks):
        is_able = (
            all(map(is_fusible, _layers_of(block))) and block.gate_proj.in_features == block.down_proj.out_features
        )
        kind = activation_of(block.act_fn, scorer.device) if is_able else None
        if not kind:
            verdicts.append(False)
            continue
        dtype = input_dtype(block.down_proj, scorer.model)
        # Large enough to reach the limits at which some models clamp, and in fp16 small enough not to overflow.
        sizes = torch.tensor([1, 3 if dtype == torch.float16 else 30])
        x = torch.outer(sizes, torch.linspace(-1, 3, block.gate_proj.in_features))[None].to(scorer.device, dtype)
        verdicts.append(_take_if_equal(block, partial(_fused_block, block, kind, GatedBlock), x))
    return verdicts


def use_triton_gates(scorer: "Scorer") -> list[bool]:
    """Moves the adapters of fused blocks into Triton's kernels, where those compile and give the same results."""
    verdicts: list[bool] = []
    like = torch.empty(0, dtype=scorer.dtype, device=scorer.device)
    blocks: Any = internals.gathered_modules(scorer.model)
    for block in blocks:
        if getattr(block.forward, "func", None) is not _fused_block:
            continue
        x = sample_like(like, 1, TRITON_SAMPLE_TOKENS, block.gate_proj.in_features)
        if not _suits_triton(*projections_of(_layers_of(block), x)):
            continue
        with_triton = partial(_fused_block, block, block.forward.args[1], TritonGatedBlock)
        try:  # What stops one, such as a missing compiler, would slowly stop them all.
            verdicts.append(all(verdicts) and _take_if_equal(block, with_triton, x))
        except Exception:
            log.warning("Triton failed", exc_info=True)
            verdicts.append(False)
    return verdicts


def _take_if_equal(block: Any, forward: Callable[[Tensor], Tensor], x: Tensor) -> bool:
    """Gives a block this `forward`, if it has the present one's output and gradients for `x`."""
    layers = _layers_of(block)
    inputs = [x.requires_grad_(), *block.parameters()]
    with random_adapters(layers):
        is_equal = agree(partial(forward, x), partial(block.forward, x), inputs, rounding_for(layers, x.dtype))
    if is_equal:
        block.forward = forward
    return is_equal
