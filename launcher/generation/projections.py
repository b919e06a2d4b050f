"""Linear layers that share an input, with their adapters, in as few matrix products as can be.

An adapter is never merged into its weights: in 16 bits, that would round most of it away.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import linear

from ftlaunch.compute.joined_weights import joined_weights
from ftlaunch.model import internals

FEW_ROWS = range(2, 5)


def product(rows: Tensor, matrix: Tensor) -> Tensor:
    """Returns `linear(rows, matrix)`. For a few rows, a CPU is up to twice as fast with the matrix on the left."""
    return (matrix @ rows.T).T.contiguous() if _are_few(rows) else linear(rows, matrix)


def _are_few(rows: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == torch.float32 and len(rows) in FEW_ROWS


def is_projection(layer: Any) -> bool:
    """Says whether `Projections` can stand in for this layer."""
    is_lora = isinstance(layer, LoraLayer)
    base = layer.base_layer if is_lora else layer
    has_plain_adapter = not (is_lora and (layer.lora_variant or any(layer.lora_bias.values())))
    return has_plain_adapter and (internals.is_plain_linear(base) or internals.dequantizer(base) is not None)


class Projections:
    """Computes these layers' outputs side by side, with their weights as they are now.

    `may_move_weights` lets frozen weights become parts of one matrix, which takes no more memory than they do.
    """

    def __init__(self, layers: Sequence[Any], dtype: torch.dtype, may_move_weights: bool) -> None:
        bases = [getattr(layer, "base_layer", layer) for layer in layers]
        self.widths = [base.out_features for base in bases]
        self._dtype = dtype
        self._bias = None
        if any(base.bias is not None for base in bases):
            like = next(base.bias for base in bases if base.bias is not None)
            biases = [like.new_zeros(base.out_features) if base.bias is None else base.bias for base in bases]
            self._bias = torch.cat(biases).to(dtype)
        self._adapter = _joined_adapter(layers, dtype)
        self._matrices = _matrices(bases, dtype, may_move_weights)

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._dtype)
        if self._adapter is None:
            parts = [product(rows, matrix()) for matrix in self._matrices]
            output = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
            output = output if self._bias is None else output.add_(self._bias)
        else:
            # The adapter's product comes first. Added to an output that is rounded to 16 bits, much would be lost.
            a, b = self._adapter
            output = linear(linear(rows, a), b, self._bias)
            columns = [output] if len(self._matrices) == 1 else output.split(self.widths, 1)
            for part, matrix in zip(columns, self._matrices, strict=True):
                if _are_few(rows):
                    part += product(rows, matrix())
                else:
                    part.addmm_(rows, matrix().T)
        return output.view(*x.shape[:-1], -1)


def _joined_adapter(layers: Sequence[Any], dtype: torch.dtype) -> tuple[Tensor, Tensor] | None:
    """Returns the layers' A matrices one below the other, and their scaled B matrices along a diagonal."""
    adapted = [isinstance(layer, LoraLayer) and not (layer.disable_adapters or layer.merged) for layer in layers]
    if not any(adapted):
        return None
    a = torch.cat([layer.lora_A["default"].weight for layer, has in zip(layers, adapted, strict=True) if has])
    blocks = [
        layer.lora_B["default"].weight * layer.scaling["default"] if has else a.new_zeros(layer.out_features, 0)
        for layer, has in zip(layers, adapted, strict=True)
    ]
    return a.to(dtype), torch.block_diag(*blocks).to(dtype)


def _matrices(bases: Sequence[Any], dtype: torch.dtype, may_move_weights: bool) -> list[Callable[[], Tensor]]:
    """Returns what gives each layer's matrix; or that of all layers at once."""
    weights = [base.weight for base in bases]
    if all(map(internals.is_plain_linear, bases)):
        if weights[0].dtype != dtype:  # The weights that are trained, of which autocast would keep copies as well.
            copy = torch.cat([weight.to(dtype) for weight in weights])
            return [lambda: copy]
        if may_move_weights and not any(weight.requires_grad for weight in weights):
            joined = joined_weights(weights)
            return [lambda: joined]

    def matrix_of(base: Any) -> Callable[[], Tensor]:
        unpack = internals.dequantizer(base) or (lambda: base.weight)
        return lambda: unpack().to(dtype)

    return [matrix_of(base) for base in bases]
