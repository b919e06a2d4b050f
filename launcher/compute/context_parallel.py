"""Context parallelism in the manner of Ulysses: the ranks of a group each compute a part of one packed row.

Every layer but attention treats tokens one by one, and so needs only its rank's part. Around attention, the ranks
exchange their states: each then has all tokens, for its share of the heads.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

Tokens = NDArray[np.int64]


@dataclass(frozen=True)
class RowPart:
    """This rank's part of a row: a run of its places, and then one filler that no other token sees.

    The filler has the row's highest position, since some rotary embeddings choose their frequencies by that.
    """

    group: Any
    """The process group of the ranks that share the row."""
    row_tokens: int

    @property
    def tokens(self) -> int:
        """Without the filler. The last ranks' parts may reach beyond the row's end."""
        return math.ceil(self.row_tokens / int(self.group.size()))

    @property
    def start(self) -> int:
        return int(self.group.rank()) * self.tokens

    def cut(self, values: Tokens, filler: int) -> Tokens:
        """From a value for each place of the row, to one for each place of this part."""
        own = values[self.start :][: self.tokens]
        return np.pad(own, (0, self.tokens + 1 - len(own)), constant_values=filler)

    def holds(self, places: Tokens) -> NDArray[np.bool_]:
        return (self.start <= places) & (places < self.start + self.tokens)

    def own_places(self, places: Tokens) -> Tokens:
        """Returns where this part has those of the row's places that it holds, and then the filler's place.

        So no rank is without a place, and each takes the same path through the backward pass and its collectives.
        """
        return np.append(places[self.holds(places)] - self.start, self.tokens)

    def join(self, values: Tensor) -> Tensor:
        """Adds up the ranks' values. Each has zeros where another has computed them."""
        joined: Tensor = _Sum.apply(values, self.group)  # type: ignore[no-untyped-call]
        return joined

    def attend(self, attention: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Runs `attention` over the whole row, for this rank's share of the heads.

        Like `attention`, it goes from (heads, tokens, width) to (tokens, heads, width).
        """
        ranks = self.group.size()
        if len(query) % ranks:
            raise ValueError(f"{ranks} ranks cannot share {len(query)} heads")
        query = query.to(value.dtype)  # Under autocast, the rotation has widened it.
        key = key.to(value.dtype)
        copies = ranks // math.gcd(len(key), ranks)
        if copies > 1:  # Several ranks have queries for one key head.
            key, value = (each[:, None].expand(-1, copies, -1, -1).flatten(0, 1) for each in (key, value))
        return self._to_own_tokens(attention(*map(self._to_own_heads, (query, key, value))))

    def _to_own_heads(self, states: Tensor) -> Tensor:
        """From (all heads, own tokens, width) to (own heads, all tokens, width)."""
        by_rank = torch.unflatten(states[:, :-1], 0, (self.group.size(), -1)).transpose(1, 2)
        return self._exchange(by_rank).flatten(0, 1)[: self.row_tokens].transpose(0, 1)

    def _to_own_tokens(self, output: Tensor) -> Tensor:
        """From (all tokens, own heads, width) to (own tokens, all heads, width)."""
        ranks = self.group.size()
        by_rank = torch.unflatten(_with_zeros(output, ranks * self.tokens), 0, (ranks, -1))
        return _with_zeros(self._exchange(by_rank).transpose(0, 1), self.tokens + 1).flatten(1, 2)

    def _exchange(self, by_rank: Tensor) -> Tensor:
        received: Tensor = _AllToAll.apply(by_rank, self.group)  # type: ignore[no-untyped-call]
        return received


def _with_zeros(states: Tensor, length: int) -> Tensor:
    """Lengthens the first dimension."""
    return torch.cat([states, states.new_zeros(length - len(states), *states.shape[1:])])


def _all_to_all(by_rank: Tensor, group: Any) -> Tensor:
    sent = by_rank.contiguous()
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received


def _all_reduce(values: Tensor, group: Any) -> Tensor:
    total = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


class _AllToAll(torch.autograd.Function):
    """Sends each slice of the first dimension to its rank. Gradients go back the same way."""

    @staticmethod
    def forward(ctx: Any, by_rank: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_to_all(by_rank, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _all_to_all(upstream, ctx.group), None


class _Sum(torch.autograd.Function):
    """Every rank computes its loss from the sum, so the gradients of all those losses are added up too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return _all_reduce(values, group)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return _all_reduce(upstream, ctx.group), None
