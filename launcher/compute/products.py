"""The matrix products of linear layers that read one input, with their adapters, forward and backward.

The adapters' A matrices are one product, and the input's gradient is added up inside the products. So the input is
read, and its gradient written, once for all of the layers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

ALL_ROWS = slice(None)
TENSORS_PER_LAYER = 4
"""Its weight, its bias, and its adapter's A and B. What it lacks is None."""
Gradients = list[Tensor | None]


@dataclass(frozen=True)
class Projection:
    """How one call of a linear layer is computed. Its tensors go through autograd, and so are kept apart."""

    dtype: torch.dtype
    dequantize: Callable[[], Tensor] | None = None
    scale: float = 1.0
    make_mask: Callable[[slice], Tensor] | None = None
    """Returns the dropout mask of these rows of the input."""


class Products:
    """Computes layers on (tokens, width) matrices.

    `operands` are in the type of the products: all A matrices one below the other, then each layer's weight, bias
    and B. A backward pass makes its `Products` from the operands that the forward pass has saved.
    """

    def __init__(self, projections: Sequence[Projection], operands: Sequence[Any]) -> None:
        self.projections = projections
        self.operands = operands
        self.dtype = projections[0].dtype
        self.a = operands[0]
        self._weights = operands[1::3]
        self._biases = operands[2::3]
        self.bs = operands[3::3]
        edges = accumulate((0 if b is None else b.shape[1] for b in self.bs), initial=0)
        self._ranks = {layer: slice(*span) for layer, span in enumerate(pairwise(edges)) if span[0] < span[1]}
        """For each layer with an adapter, its rows of A."""
        self._has_dropout = any(each.make_mask for each in projections)

    @classmethod
    def of_layers(cls, projections: Sequence[Projection], tensors: Sequence[Any]) -> Self:
        """Casts the layers' own tensors to operands. All adapters take one launch."""
        dtype = projections[0].dtype
        own_as = [a for a in tensors[2::TENSORS_PER_LAYER] if a is not None]
        own_bs = tensors[3::TENSORS_PER_LAYER]
        bs = [None if b is None else torch.empty_like(b, dtype=dtype) for b in own_bs]
        operands: list[Any] = [None]
        if own_as:
            ranks = [len(a) for a in own_as]
            operands[0] = own_as[0].new_empty(sum(ranks), own_as[0].shape[1], dtype=dtype)
            torch._foreach_copy_([*operands[0].split(ranks), *_present(bs)], [*own_as, *_present(own_bs)])
        for layer, projection in enumerate(projections):
            weight = tensors[TENSORS_PER_LAYER * layer]
            bias = tensors[TENSORS_PER_LAYER * layer + 1]
            operands += [weight if projection.dequantize else weight.to(dtype), bias, bs[layer]]
        return cls(projections, operands)

    def unpacked(self) -> Self:
        """Returns the same products with their quantized weights unpacked, for use on many tiles."""
        operands = list(self.operands)
        operands[1::3] = map(self._matrix, range(len(self.projections)))
        return type(self)([replace(each, dequantize=None) for each in self.projections], operands)

    def frozen(self) -> Self:
        """Returns the same products without their adapters."""
        operands = list(self.operands)
        operands[::3] = [None] * (1 + len(self.projections))
        return type(self)(self.projections, operands)

    def low_rank(self, x: Tensor, rows: slice = ALL_ROWS) -> Tensor | None:
        """Returns `x` times each adapter's A, side by side. `rows` says which of the pass's tokens `x` holds."""
        if self.a is None:
            return None
        low_rank = x.new_empty(len(x), len(self.a))
        if not self._has_dropout:
            return torch.mm(x, self.a.T, out=low_rank)
        for layer, ranks in self._ranks.items():
            mask = self._mask(layer, rows)
            low_rank[:, ranks].addmm_(x if mask is None else mask.mul_(x), self.a[ranks].T, beta=0)
        return low_rank

    def forward(self, x: Tensor, low_rank: Any, outputs: Sequence[Tensor]) -> None:
        """Writes each layer's result into its matrix among `outputs`."""
        for layer, output in enumerate(outputs):
            if ranks := self._ranks.get(layer):
                # The adapter's product comes first. Added to an output that is rounded to 16 bits, much would be lost.
                output.addmm_(low_rank[:, ranks], self.bs[layer].T, beta=0, alpha=self.projections[layer].scale)
                output.addmm_(x, self._matrix(layer).T)
            else:
                torch.mm(x, self._matrix(layer).T, out=output)
            if self._biases[layer] is not None:
                output.add_(self._biases[layer])

    def backward(
        self, upstreams: Sequence[Tensor], low_rank: Any, to_x: Tensor | None, rows: slice = ALL_ROWS
    ) -> Callable[[Tensor, Sequence[bool]], Gradients]:
        """Writes the input's gradient into `to_x`, if that is given.

        Returns a function for the gradients of the layers' tensors. It takes the input, which a caller may have to
        compute again first, and says of each tensor whether it is trained.
        """
        through_b = self.through_b(upstreams)
        masks = {layer: self._mask(layer, rows) for layer in self._ranks}
        if to_x is not None:
            self.to_input(upstreams, through_b, masks, to_x)

        def to_layers(x: Tensor, is_trained: Sequence[bool]) -> Gradients:
            to_adapters = iter(self._to_adapters(upstreams, x, low_rank, through_b, masks))
            gradients: Gradients = []
            for layer, upstream in enumerate(upstreams):
                gradients.append(upstream.T.mm(x) if is_trained[TENSORS_PER_LAYER * layer] else None)
                gradients.append(upstream.sum(0) if is_trained[TENSORS_PER_LAYER * layer + 1] else None)
                gradients += [next(to_adapters), next(to_adapters)] if layer in self._ranks else [None, None]
            return gradients

        return to_layers

    def through_b(self, upstreams: Sequence[Tensor]) -> Tensor | None:
        """Returns the gradient of `low_rank`: each layer's own gradient times its scaled B."""
        if self.a is None:
            return None
        through_b: Tensor = self.a.new_empty(len(upstreams[0]), len(self.a))
        for layer, ranks in self._ranks.items():
            through_b[:, ranks].addmm_(upstreams[layer], self.bs[layer], beta=0, alpha=self.projections[layer].scale)
        return through_b

    def to_b(self, layer: int, low_rank: Tensor, upstream: Tensor) -> Tensor:
        """Returns the gradient of a layer's B. A CPU is faster at its transpose."""
        shape = self.bs[layer].shape
        to_b = upstream.new_empty(shape[::-1]).T if upstream.is_cpu else upstream.new_empty(shape)
        return to_b.addmm_(upstream.T, low_rank[:, self._ranks[layer]], beta=0, alpha=self.projections[layer].scale)

    def to_input(self, upstreams: Sequence[Tensor], through_b: Any, masks: dict[int, Any], to_x: Tensor) -> None:
        """Writes the input's gradient into `to_x`."""
        if self._has_dropout:
            for number, (layer, ranks) in enumerate(self._ranks.items()):
                part = torch.mm(through_b[:, ranks], self.a[ranks], out=None if number else to_x)
                if masks[layer] is not None:
                    part.mul_(masks[layer])
                if number:
                    to_x.add_(part)
        elif self._ranks:
            torch.mm(through_b, self.a, out=to_x)
        for layer, upstream in enumerate(upstreams):
            to_x.addmm_(upstream, self._matrix(layer), beta=1 if layer or self._ranks else 0)

    def _to_adapters(
        self, upstreams: Sequence[Tensor], x: Tensor, low_rank: Any, through_b: Any, masks: dict[int, Any]
    ) -> list[Tensor]:
        """Returns the gradients of A and B for each adapter in turn, in fp32."""
        if not self._ranks:
            return []
        to_all_as: Any = None if self._has_dropout else through_b.T.mm(x)
        gradients = []
        for layer, ranks in self._ranks.items():
            if to_all_as is None:
                gradients.append(through_b[:, ranks].T.mm(x if masks[layer] is None else masks[layer].mul_(x)))
            else:
                gradients.append(to_all_as[ranks])
            gradients.append(self.to_b(layer, low_rank, upstreams[layer]))
        widened = [torch.empty_like(each, dtype=torch.float32) for each in gradients]
        torch._foreach_copy_(widened, gradients)
        return widened

    def _matrix(self, layer: int) -> Tensor:
        dequantize = self.projections[layer].dequantize
        matrix: Tensor = dequantize().to(self.dtype) if dequantize else self._weights[layer]
        return matrix

    def _mask(self, layer: int, rows: slice) -> Tensor | None:
        make_mask = self.projections[layer].make_mask
        return make_mask(rows) if make_mask else None


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [each for each in tensors if each is not None]
