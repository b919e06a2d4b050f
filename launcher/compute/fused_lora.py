"""LoRA layers in fewer passes and less memory, with dropout and on quantized weights too. Plain torch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from ftlaunch.compute.dropout import SeededDropout
from ftlaunch.compute.passes import compute_dtype
from ftlaunch.compute.products import Products, Projection
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model import internals

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer

INT8_ROUNDING = 0.05
"""bitsandbytes rounds a layer's input to 8 bits as well, and the fused layer does not."""


def _outputs(products: Products, x: Tensor, widths: Sequence[int]) -> tuple[list[Tensor], Tensor, Tensor | None]:
    """Returns the layers' outputs, and what the backward pass needs: the input as a matrix, and its low-rank form."""
    inputs = x.flatten(0, -2).to(products.dtype)
    low_rank = products.low_rank(inputs)
    outputs = [inputs.new_empty(*x.shape[:-1], width) for width in widths]
    products.forward(inputs, low_rank, [each.flatten(0, -2) for each in outputs])
    return outputs, inputs, low_rank


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projections: list[Projection], widths: list[int], *tensors: Any) -> Any:
        products = Products.of_layers(projections, tensors)
        outputs, inputs, low_rank = _outputs(products, x, widths)
        ctx.save_for_backward(inputs, low_rank, *products.operands)
        ctx.projections = projections
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstreams: Tensor) -> tuple[Any, ...]:
        inputs, low_rank, *operands = ctx.saved_tensors
        to_x = inputs.new_empty(*upstreams[0].shape[:-1], inputs.shape[1]) if ctx.needs_input_grad[0] else None
        to_layers = Products(ctx.projections, operands).backward(
            [each.flatten(0, -2) for each in upstreams], low_rank, None if to_x is None else to_x.flatten(0, -2)
        )
        return to_x, None, None, *to_layers(inputs, ctx.needs_input_grad[3:])


def fused_linears(layers: Sequence[Any], x: Tensor) -> Sequence[Tensor]:
    """Returns the output of each of these fusible layers for one input."""
    projections, tensors = projections_of(layers, x)
    widths = [layer.out_features for layer in layers]
    if not torch.is_grad_enabled():  # In sampling, autograd's bookkeeping would cost more than the products.
        return _outputs(Products.of_layers(projections, tensors), x, widths)[0]
    outputs: Sequence[Tensor] = _Linears.apply(x, projections, widths, *tensors)  # type: ignore[no-untyped-call]
    return outputs


def fuse_lora(scorer: "Scorer") -> list[bool]:
    """Fuses the LoRA layers that give peft's output and gradients on a sample. DoRA stays with peft."""
    verdicts = []
    for layer in internals.gathered_modules(scorer.model):
        if _is_candidate(layer):
            verdicts.append(_equals_peft(layer, scorer.model.dtype))
            if verdicts[-1]:
                layer.forward = partial(_fused_layer, layer)
    return verdicts


def _is_candidate(layer: Any) -> bool:
    return (
        isinstance(layer, LoraLayer)
        and _is_linear(layer.base_layer)
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity | SeededDropout)
    )


def _is_linear(layer: Any) -> bool:
    return internals.is_plain_linear(layer) or internals.dequantizer(layer) is not None


def _equals_peft(layer: Any, dtype: torch.dtype) -> bool:
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight
    dropout = layer.lora_dropout["default"]
    x = sample_like(a, 2, a.shape[1]).to(dtype).requires_grad_()

    def with_same_masks(forward: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.random.fork_rng([x.device] * (x.device.type != "cpu"), device_type=x.device.type):
            return forward(x)

    was_training = dropout.training
    dropout.train()
    try:
        fused = partial(with_same_masks, partial(_fused_layer, layer))
        with random_adapters([layer]):
            return agree(fused, partial(with_same_masks, layer.forward), (x, a, b), rounding_for([layer], dtype))
    finally:
        dropout.train(was_training)


@contextmanager
def random_adapters(layers: Sequence[Any]) -> Iterator[None]:
    """Gives these layers' adapters a random B, for a proof. A new adapter's is zero, and would hide any fault."""
    bs = [layer.lora_B["default"].weight for layer in layers if isinstance(layer, LoraLayer)]
    own = [b.data for b in bs]
    for seed, b in enumerate(bs):
        b.data = 0.1 * sample_like(b, *b.shape, seed=seed)
    try:
        yield
    finally:
        for b, data in zip(bs, own, strict=True):
            b.data = data


def rounding_for(layers: Sequence[Any], dtype: torch.dtype) -> float:
    """Returns how far the fused form of these layers may be from their own."""
    has_int8 = any(_base_of(layer).weight.dtype == torch.int8 for layer in layers)
    return INT8_ROUNDING if has_int8 else rounding_of(dtype)


def input_dtype(layer: Any, model: Any) -> torch.dtype:
    """Returns the type of input that a layer takes without autocast."""
    base = _base_of(layer)
    dtype: torch.dtype = base.weight.dtype if internals.is_plain_linear(base) else model.dtype
    return dtype


def is_fusible(layer: Any) -> bool:
    """Says whether `projections_of` can stand in for this layer."""
    return getattr(layer.forward, "func", None) is _fused_layer or _is_linear(layer)


def projections_of(layers: Sequence[Any], x: Tensor) -> tuple[list[Projection], list[Any]]:
    """Returns the arguments of `Products.of_layers`, for a call on the tokens of `x`."""
    dtype = compute_dtype(x)
    projections = []
    tensors = []
    for layer in layers:
        base = _base_of(layer)
        dequantize = internals.dequantizer(base)
        if base is layer or layer.disable_adapters or layer.merged:
            projections.append(Projection(dtype, dequantize))
            tensors += [base.weight, base.bias, None, None]
            continue
        dropout = layer.lora_dropout["default"]
        scale = layer.scaling["default"]
        make_mask = None
        if isinstance(dropout, SeededDropout) and dropout.is_active:
            scale = scale / (1 - dropout.p)
            make_mask = dropout.mask_maker(x.shape[:-1].numel(), layer.in_features, dtype, x.device)
        projections.append(Projection(dtype, dequantize, scale, make_mask))
        tensors += [base.weight, base.bias, layer.lora_A["default"].weight, layer.lora_B["default"].weight]
    return projections, tensors


def _base_of(layer: Any) -> Any:
    return layer.base_layer if isinstance(layer, LoraLayer) else layer


def is_decoding(x: Tensor) -> bool:
    """Says whether `x` is one new token of each sequence that is being sampled."""
    return x.ndim == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()


def _fused_layer(layer: Any, x: Tensor) -> Any:
    # For single tokens, bitsandbytes has kernels that multiply without unpacking the weights.
    if x.ndim < 2 or not x.numel() or (is_decoding(x) and internals.dequantizer(layer.base_layer)):
        return type(layer).forward(layer, x)
    return fused_linears([layer], x)[0]
