"""The processes that train one model together."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Ranks:
    index: int
    count: int
    device: torch.device

    @property
    def is_first(self) -> bool:
        return self.index == 0

    def broadcast(self, value: Any) -> Any:
        """Returns the first rank's value."""
        values = [value]
        if self.count > 1:
            torch.distributed.broadcast_object_list(values)
        return values[0]

    def mean(self, *values: float) -> list[float]:
        if self.count == 1:
            return list(values)
        totals = torch.tensor(values, dtype=torch.float32, device=self.device)
        torch.distributed.all_reduce(totals)
        return [total / self.count for total in totals.tolist()]

    def barrier(self) -> None:
        self.mean(0)


def local_part(tensor: Any) -> Any:
    """Returns this rank's shard of a sharded tensor, and any other as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def gradient_norm(model: Any) -> Any:
    """Returns the norm of the gradients that this rank holds; None if there are none."""
    gradients = [local_part(weight.grad) for weight in model.parameters() if weight.grad is not None]
    norms = [(each.coalesce().values() if each.is_sparse else each).float().norm() for each in gradients]
    return torch.stack([norm.to(norms[0].device) for norm in norms]).norm() if norms else None
