"""Checksums the weights where they lie: frozen ones must stay as they were loaded, and replicas must agree."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftlaunch.guards.corruption import raise_corruption
from ftlaunch.model import internals, tensors
from ftlaunch.training.hooks import Runner, StepHook

INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksums(named: Mapping[str, Tensor]) -> dict[str, int]:
    """Sums each tensor's bits as integers that wrap around: exact in any order, and changed by any one flipped bit."""
    bits = {name: tensor.data.view(INTEGERS[tensor.element_size()]) for name, tensor in named.items()}
    sums = {name: each.sum(dtype=each.dtype) for name, each in bits.items()}  # all queued before the first is read
    return {name: int(total) for name, total in sums.items()}


class _Mark(NamedTuple):
    """The state of a frozen weight."""

    write_stamp: tuple[int, int]
    checksum: int


class WeightCheck(StepHook):
    """Raises `SilentCorruptionError` if a bit of a frozen weight has flipped, or if the ranks' copies differ."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._marks = self._mark_frozen()

    def check_weights(self) -> None:
        self._check_frozen()
        if self.context.world > 1:
            self._check_replicas(dict(self._trained(are_sharded=False)), shard=0)
        if self.context.plan.replicas > 1:
            self._check_replicas(dict(self._trained(are_sharded=True)), self.context.rank % self.context.plan.shards)

    def _check_frozen(self) -> None:
        before = self._marks
        self._marks = self._mark_frozen()
        flipped = [name for name, mark in self._marks.items() if name in before and _has_flipped(before[name], mark)]
        by_rank = self.context.all_gather(flipped if self._is_fault(flipped) else [])
        for names in filter(None, by_rank):
            suspects = [bool(each) for each in by_rank]
            raise_corruption(self.context, suspects, f"the frozen weight {names[0]} has changed in memory")

    def _check_replicas(self, named: Mapping[str, Tensor], shard: int) -> None:
        """Compares the ranks that have this shard, on one kind of device. Another kind rounds updates differently."""
        context = self.context
        by_rank = context.all_gather(((_kind_of(context.device), shard), checksums(named)))
        for kind in dict.fromkeys(kind for kind, _ in by_rank):
            alike = {rank: sums for rank, (its_kind, sums) in enumerate(by_rank) if its_kind == kind}
            differing = [name for name in alike[min(alike)] if len({sums.get(name) for sums in alike.values()}) > 1]
            if self._is_fault(differing):
                name = differing[0]
                votes = Counter(sums.get(name) for sums in alike.values())
                is_alone = [rank in alike and votes[alike[rank].get(name)] == 1 for rank in range(context.world)]
                raise_corruption(context, is_alone, f"the ranks' copies of {name} differ")

    def _is_fault(self, changed: list[str]) -> bool:
        """Says whether these weights' change is a fault. A recipe that is not pure may mean to write to several."""
        return bool(changed) if self.recipe.is_pure else len(changed) == 1

    def _mark_frozen(self) -> dict[str, _Mark]:
        frozen = dict(_frozen_weights(self.recipe.model, ""))
        reference = getattr(self.recipe.trainer, "ref_model", None)
        if reference is not None:
            frozen |= _frozen_weights(reference, "reference.")
        sums = checksums({name: tensors.local(weight) for name, weight in frozen.items()})
        return {name: _Mark(internals.write_stamp(weight), sums[name]) for name, weight in frozen.items()}

    def _trained(self, are_sharded: bool) -> Iterator[tuple[str, Tensor]]:
        """Yields this rank's shards of trainable weights and of their optimizer state; or those that it has whole."""
        for name, weight in tensors.trainable(self.recipe.model).items():
            if isinstance(weight, DTensor) == are_sharded:
                yield name, tensors.local(weight)
                for key, value in self.recipe.optimizer.state.get(weight, {}).items():
                    if type(value) in (Tensor, DTensor):
                        yield f"{name}'s {key}", tensors.local(value)


def _frozen_weights(model: torch.nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    internals.reshard(model)
    for name, weight in model.named_parameters():
        if not weight.requires_grad:
            yield prefix + name, weight
            quantization = getattr(weight, "quant_state", None)
            if quantization is not None:
                yield f"{prefix}{name}.absmax", quantization.absmax


def _has_flipped(before: _Mark, now: _Mark) -> bool:
    """Says whether the checksum has changed though torch knows of no write. Some models rescale their own weights."""
    return before.write_stamp == now.write_stamp and before.checksum != now.checksum


def _kind_of(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
