"""LoRA layers in fewer passes and less memory, with dropout and on quantized weights too. Plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from ftlaunch.compute.dropout import SeededDropout
from ftlaunch.compute.passes import compute_dtype
from ftlaunch.compute.proving import agree, rounding_of, sample_like
from ftlaunch.model import internals

if TYPE_CHECKING:
    from ftlaunch.compute.scoring import Scorer

INT8_ROUNDING = 0.05
"""bitsandbytes rounds a layer's input to 8 bits as well, and the fused layer does not."""


@dataclass(frozen=True)
class Projection:
    """One call of a linear layer, with or without an adapter. Its tensors go through autograd, and so come apart."""

    dtype: torch.dtype
    dequantize: Callable[[], Tensor] | None = None
    scale: float = 1.0
    make_mask: Callable[[], Tensor] | None = None

    def _matrix(self, weight: Tensor) -> Tensor:
        return (self.dequantize() if self.dequantize else weight).to(self.dtype)

    def _dropped(self, x: Tensor) -> Tensor:
        return self.make_mask().mul_(x) if self.make_mask else x

    def forward(self, x: Tensor, weight: Tensor, bias: Any, a: Any, b: Any) -> tuple[Tensor, list[Any]]:
        """Returns the output, and what the backward pass needs besides `x`."""
        inputs = x.flatten(0, -2)
        matrix = self._matrix(weight)
        low_rank = None
        output = x.new_empty(*x.shape[:-1], len(matrix))
        if a is None:
            torch.mm(inputs, matrix.T, out=output.flatten(0, -2))
        else:
            a = a.to(self.dtype)
            b = b.to(self.dtype)
            low_rank = self._dropped(inputs).mm(a.T).mul_(self.scale)
            # The adapter's product comes first. Added to an output that is rounded to 16 bits, much would be lost.
            torch.mm(low_rank, b.T, out=output.flatten(0, -2)).addmm_(inputs, matrix.T)
        return output if bias is None else output.add_(bias), [weight, a, b, low_rank]

    def backward(self, upstream: Tensor, kept: list[Any], to_input: bool) -> tuple[Any, Callable[..., tuple[Any, ...]]]:
        """Returns the gradient of `x`, and a function from `x` to those of the other tensors."""
        (weight, a, b, low_rank) = kept
        gradient = upstream.flatten(0, -2)
        through_b: Any = None if a is None else gradient.mm(b).mul_(self.scale)
        mask = self.make_mask() if self.make_mask else None
        to_x = None
        if to_input and a is None:
            to_x = gradient.mm(self._matrix(weight))
        elif to_input:
            to_x = through_b.mm(a) if mask is None else through_b.mm(a).mul_(mask)
            to_x.addmm_(gradient, self._matrix(weight))

        def to_layer(x: Tensor, is_trained: tuple[bool, ...]) -> tuple[Any, ...]:
            x = x.flatten(0, -2)
            to_base = gradient.T.mm(x) if is_trained[0] else None, gradient.sum(0) if is_trained[1] else None
            if a is None:
                return *to_base, None, None
            return *to_base, through_b.T.mm(x if mask is None else mask.mul_(x)), low_rank.T.mm(gradient).T

        return None if to_x is None else to_x.view(*upstream.shape[:-1], -1), to_layer


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, projection: Projection, *tensors: Any) -> Tensor:
        output, kept = projection.forward(x.to(projection.dtype), *tensors)
        ctx.save_for_backward(x, *kept)
        ctx.projection = projection
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        x, *kept = ctx.saved_tensors
        to_x, to_layer = ctx.projection.backward(upstream, kept, ctx.needs_input_grad[0])
        return to_x, None, *to_layer(x.to(upstream.dtype), ctx.needs_input_grad[2:])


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
        and (internals.is_plain_linear(layer.base_layer) or internals.dequantizer(layer.base_layer) is not None)
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity | SeededDropout)
    )


def _equals_peft(layer: Any, dtype: torch.dtype) -> bool:
    """A new adapter's B is zero, so a random one stands in for it."""
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight
    dropout = layer.lora_dropout["default"]
    x = sample_like(a, 2, a.shape[1]).to(dtype).requires_grad_()

    def with_same_masks(forward: Callable[[Tensor], Tensor]) -> Tensor:
        with torch.random.fork_rng([x.device] * (x.device.type != "cpu"), device_type=x.device.type):
            return forward(x)

    rounding = INT8_ROUNDING if layer.base_layer.weight.dtype == torch.int8 else rounding_of(dtype)
    own = b.data
    b.data = 0.1 * sample_like(b, *b.shape)
    was_training = dropout.training
    dropout.train()
    try:
        fused = partial(_fused_layer, layer)
        plain = layer.forward
        return agree(partial(with_same_masks, fused), partial(with_same_masks, plain), (x, a, b), rounding)
    finally:
        b.data = own
        dropout.train(was_training)


def is_fusible(layer: Any) -> bool:
    """Whether `projection_of` can stand in for this layer."""
    return getattr(layer.forward, "func", None) is _fused_layer or internals.is_plain_linear(layer)


def projection_of(layer: Any, x: Tensor) -> tuple[Any, ...]:
    """Returns the layer's `Projection`, then the arguments of its `forward` after `x`."""
    base = getattr(layer, "base_layer", layer)
    dtype = compute_dtype(x)
    dequantize = internals.dequantizer(base)
    if base is layer or layer.disable_adapters or layer.merged:
        return Projection(dtype, dequantize), base.weight, base.bias, None, None
    dropout = layer.lora_dropout["default"]
    scale = layer.scaling["default"]
    make_mask = None
    if isinstance(dropout, SeededDropout) and dropout.is_active:
        scale = scale / (1 - dropout.p)
        make_mask = dropout.mask_maker(x, dtype)
    a = layer.lora_A["default"].weight
    b = layer.lora_B["default"].weight
    return Projection(dtype, dequantize, scale, make_mask), base.weight, base.bias, a, b


def is_decoding(x: Tensor) -> bool:
    """Whether `x` is one new token of each sequence that is being sampled."""
    return x.ndim == 3 and x.shape[1] == 1 and not torch.is_grad_enabled()


def _fused_layer(layer: Any, x: Tensor) -> Any:
    projection, *tensors = projection_of(layer, x)
    # For single tokens, bitsandbytes has kernels that multiply without unpacking the weights.
    if x.ndim < 2 or not x.numel() or (projection.dequantize and is_decoding(x)):
        return type(layer).forward(layer, x)
    if not torch.is_grad_enabled():  # In sampling, autograd's bookkeeping would cost more than the products.
        return projection.forward(x.to(projection.dtype), *tensors)[0]
    return _LoraLinear.apply(x, projection, *tensors)  # type: ignore[no-untyped-call]
