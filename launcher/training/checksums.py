"""Checksums the weights where they lie: frozen ones must stay as they were loaded, and replicas must agree."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftlaunch.model import internals, tensors
from ftlaunch.training.context import Context
from ftlaunch.training.replays import accuse

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(named: Mapping[str, Tensor]) -> dict[str, int]:
    """Sums each tensor's bits as integers that wrap around: exact in any order, and changed by any one flipped bit."""
    bits = {name: tensor.data.view(INTEGERS[tensor.element_size()]) for name, tensor in named.items()}
    sums = {name: each.sum(dtype=each.dtype) for name, each in bits.items()}  # all queued before the first is read
    return {name: int(total) for name, total in sums.items()}


class WeightCheck:
    def __init__(self, context: Context, trainer: Any, is_pure: bool) -> None:
        """`is_pure`: only the optimizer writes to weights. Otherwise, changes in several are taken to be meant."""
        self._context, self._trainer, self._is_pure = context, trainer, is_pure
        self._loaded = self._frozen_marks()

    def __call__(self) -> None:
        """Raises `SilentCorruptionError`. Every rank must call it."""
        self._check_frozen()
        if self._context.world > 1:
            self._check_replicas()

    def _check_frozen(self) -> None:
        before, self._loaded = self._loaded, self._frozen_marks()
        changed = [name for name, (stamp, total) in self._loaded.items() if _is_flipped(before.get(name), stamp, total)]
        everyone = self._context.all_gather(changed if self._is_fault(changed) else [])
        if names := next(filter(None, everyone), None):
            accuse(self._context, list(map(bool, everyone)), f"the frozen weight {names[0]} has changed in memory")

    def _check_replicas(self) -> None:
        context = self._context
        everyone = context.all_gather((_kind_of(context.device), checksums(dict(self._replicated()))))
        # Another kind of device rounds the update differently, so each rank is held against its own kind.
        for kind in dict.fromkeys(kind for kind, _ in everyone):
            alike = {rank: sums for rank, (its_kind, sums) in enumerate(everyone) if its_kind == kind}
            names = [name for name in alike[min(alike)] if len({sums.get(name) for sums in alike.values()}) > 1]
            if self._is_fault(names):
                votes = Counter(sums.get(names[0]) for sums in alike.values())
                alone = [rank in alike and votes[alike[rank].get(names[0])] == 1 for rank in range(context.world)]
                accuse(context, alone, f"the ranks' copies of {names[0]} differ")

    def _is_fault(self, changed: list[str]) -> bool:
        return bool(changed) if self._is_pure else len(changed) == 1

    def _frozen_marks(self) -> dict[str, tuple[tuple[int, int], int]]:
        frozen = dict(self._frozen(self._trainer.model, ""))
        if (reference := getattr(self._trainer, "ref_model", None)) is not None:
            frozen |= self._frozen(reference, "reference.")
        sums = checksums({name: tensors.local(weight) for name, weight in frozen.items()})
        return {name: (internals.write_stamp(weight), sums[name]) for name, weight in frozen.items()}

    def _frozen(self, model: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
        internals.reshard(model)
        for name, weight in model.named_parameters():
            if not weight.requires_grad:
                yield prefix + name, weight
                if (quantization := getattr(weight, "quant_state", None)) is not None:
                    yield f"{prefix}{name}.absmax", quantization.absmax

    def _replicated(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in tensors.trainable(self._trainer.model).items():
            if not isinstance(weight, DTensor):
                yield name, weight
                state = self._trainer.optimizer.state.get(weight, {})
                yield from ((f"{name}'s {key}", value) for key, value in state.items() if type(value) is Tensor)


def _is_flipped(before: tuple[tuple[int, int], int] | None, stamp: tuple[int, int], total: int) -> bool:
    """Changed, though torch knows of no write. Some models rescale their own weights."""
    return before is not None and before[0] == stamp and before[1] != total


def _kind_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
