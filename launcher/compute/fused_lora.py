"""LoRA layers, and the gated feed-forward blocks around them, in fewer passes and less memory. Plain torch."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: float) -> tuple[Tensor, ...]:
    """Returns the output, then what `_backward` needs besides `x`."""
    inputs, a, b = x.flatten(0, -2), a.to(weight.dtype), b.to(weight.dtype)
    low_rank = inputs.mm(a.T).mul_(scale)
    output = torch.empty((*x.shape[:-1], len(weight)), dtype=weight.dtype, device=x.device)
    # The adapter's product comes first. Added to an output that is already rounded to 16 bits, much would be lost.
    torch.mm(low_rank, b.T, out=output.flatten(0, -2)).addmm_(inputs, weight.T)
    return output if bias is None else output.add_(bias), low_rank, weight, a, b


def _backward(upstream: Tensor, x: Tensor, kept: list[Tensor], scale: float, to_input: bool) -> tuple[Any, ...]:
    """Returns the gradients of `_forward`'s arguments."""
    (low_rank, weight, a, b), gradient = kept, upstream.flatten(0, -2)
    through_b = gradient.mm(b).mul_(scale)
    to_x = through_b.mm(a).addmm_(gradient, weight).view(x.shape) if to_input else None
    return to_x, None, None, through_b.T.mm(x.flatten(0, -2)), gradient.T.mm(low_rank), None


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *layer: Any) -> Tensor:
        x, ctx.scale = x.to(layer[0].dtype), layer[-1]
        output, *kept = _forward(x, *layer)
        ctx.save_for_backward(x, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        x, *kept = ctx.saved_tensors
        return _backward(upstream, x, kept, ctx.scale, ctx.needs_input_grad[0])


class _GatedLoraLinear(torch.autograd.Function):
    """A layer whose input is `activation(gate) * up`. Computing that again later halves what the block keeps."""

    @staticmethod
    def forward(ctx: Any, activation: Callable[[Tensor], Tensor], gate: Tensor, up: Tensor, *layer: Any) -> Tensor:
        ctx.activation, ctx.scale = activation, layer[-1]
        output, *kept = _forward((activation(gate) * up).to(layer[0].dtype), *layer)
        ctx.save_for_backward(gate, up, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
        gate, up, *kept = ctx.saved_tensors
        with torch.enable_grad():
            activated = ctx.activation(gate := gate.detach().requires_grad_())
        to_x, *to_layer = _backward(upstream, (activated * up).to(upstream.dtype), kept, ctx.scale, to_input=True)
        to_up = to_x * activated
        return None, *torch.autograd.grad(activated, gate, to_x.mul_(up)), to_up, *to_layer


def fuse_lora(model: torch.nn.Module) -> int:
    """Fuses the LoRA layers that give peft's result on a sample, and says how many.

    Dropout, DoRA and quantized layers stay with peft.
    """
    layers = [layer for layer in model.modules() if _is_plain_lora(layer) and _equals_peft(layer)]
    for layer in layers:
        layer.forward = types.MethodType(_fused_layer, layer)
    return len(layers)


@torch.no_grad()
def fuse_feed_forward(model: torch.nn.Module) -> int:
    """Fuses the gated blocks that give the fused result on a sample, and says how many."""
    fused = 0
    for block in model.modules():
        has_parts = {name for name, _ in block.named_children()} == {"gate_proj", "up_proj", "down_proj", "act_fn"}
        down: Any = has_parts and block.down_proj
        is_fused = has_parts and getattr(down.forward, "__func__", None) is _fused_layer
        if not is_fused or any(block.get_submodule("act_fn").parameters()):
            continue
        # Large enough to reach the limits at which some models clamp.
        sample = torch.outer(torch.tensor([1, 30]), torch.linspace(-1, 3, down.out_features))[None].to(down.weight)
        if torch.equal(_fused_block(block, sample), block(sample)):
            block.forward, fused = types.MethodType(_fused_block, block), fused + 1
    return fused


def _is_plain_lora(layer: Any) -> bool:
    return (
        type(layer) is LoraLinear
        and type(layer.base_layer) is torch.nn.Linear
        and not layer.lora_variant
        and isinstance(layer.lora_dropout["default"], torch.nn.Identity)
    )


@torch.enable_grad()
def _equals_peft(layer: Any) -> bool:
    """Compares the output and all three gradients. A new adapter's B is zero, so a random one stands in for it."""
    weight, a, b = layer.base_layer.weight, layer.lora_A["default"].weight, layer.lora_B["default"].weight
    generator = torch.Generator().manual_seed(0)  # The run's own random state is left alone.
    x, upstream = (torch.randn(2, size, generator=generator).to(weight) for size in reversed(weight.shape))
    stand_in = (0.1 * torch.randn(b.shape, generator=generator)).to(b)

    def results(forward: Callable[[Tensor], Tensor]) -> tuple[Tensor, ...]:
        output = forward(x.requires_grad_())
        return output.detach(), *torch.autograd.grad(output, (x, a, b), upstream.to(output))

    own, b.data = b.data, stand_in
    try:
        with torch.autocast(weight.device.type, enabled=False):  # It would cache its cast of the stand-in.
            pairs = zip(results(functools.partial(_fused_layer, layer)), results(layer), strict=True)
    finally:
        b.data = own
    rounding = max(1e-4, 4 * torch.finfo(weight.dtype).eps)
    return all(torch.dist(found.float(), wanted.float()) <= rounding * wanted.float().norm() for found, wanted in pairs)


def _parts(layer: Any, x: Tensor) -> tuple[Any, ...] | None:
    """Returns `_forward`'s arguments after `x`, or None while the adapter is not in use."""
    if layer.disable_adapters or layer.merged or x.ndim < 2:
        return None
    base, a, b = layer.base_layer, layer.lora_A["default"], layer.lora_B["default"]
    return base.weight, base.bias, a.weight, b.weight, layer.scaling["default"]


def _fused_layer(layer: Any, x: Tensor) -> Any:
    parts = _parts(layer, x)
    if parts and not torch.is_grad_enabled():  # In sampling, autograd's bookkeeping would cost more than the products.
        return _forward(x.to(parts[0].dtype), *parts)[0]
    return _LoraLinear.apply(x, *parts) if parts else LoraLinear.forward(layer, x)  # type: ignore[no-untyped-call]


def _fused_block(block: Any, x: Tensor) -> Any:
    if not (parts := _parts(block.down_proj, x)):
        return type(block).forward(block, x)
    return _GatedLoraLinear.apply(block.act_fn, block.gate_proj(x), block.up_proj(x), *parts)  # type: ignore[no-untyped-call]
