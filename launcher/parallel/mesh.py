"""The ranks of a run, and all that training must do differently when they shard the weights."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from ftlaunch.failures.causes import Interrupted
from ftlaunch.findings import Refusal
from ftlaunch.model import internals
from ftlaunch.parallel.distributed import connect, host_group, set_up_device
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.heartbeat import HeartbeatWriter, Phase

T = TypeVar("T")


class Mesh:
    """One or more ranks, each of which holds the whole model and takes its share of each batch."""

    rank_can_act_alone = True
    """Whether one rank may make a forward pass, or fail in one, without the others."""

    def __init__(self, plan: Plan, rank: int, local_rank: int, local_world: int, heartbeat: HeartbeatWriter) -> None:
        """Sets up this rank's device, and connects to the other ranks. `local_world` counts those on this node."""
        self.rank = rank
        self.world = plan.processes
        self.device = set_up_device(plan, local_rank)
        self._local_world = local_world
        self._heartbeat = heartbeat
        self._host_group = None
        if self.world > 1:
            heartbeat.beat(Phase.CONNECTING)  # The watchdog gives this phase little time.
            connect(plan, self.device)
            self._host_group = host_group(plan, self.device)
            heartbeat.beat(Phase.LOADING)

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in order of rank. Every rank must call it."""
        values = [value] * self.world
        if self.world > 1:
            with self._heartbeat.waiting():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def forward_passes(self, micro_batches: Sequence[int], has_backward: bool) -> int:
        """Returns how many passes this rank must make, given each rank's number of micro-batches."""
        own = micro_batches[self.rank]
        return max(own, 1) if has_backward else own  # DDP averages the gradients in every rank's last pass.

    def input_device(self, model: Any) -> torch.device:
        """Returns where the model takes its input."""
        device: torch.device = model.get_input_embeddings().weight.device
        return device

    def joint_pass(self) -> AbstractContextManager[object]:
        """Goes around a forward pass that all ranks make, so that the watchdog knows if one may wait for another."""
        return nullcontext()

    def uneven_passes(self, model: Any, may_gather: bool) -> AbstractContextManager[object]:
        """Goes around work in which ranks make different numbers of forward passes, such as generation.

        `may_gather` says that each rank has room for the whole model meanwhile.
        """
        return nullcontext()

    def checkpoint_writers_on_node(self) -> int:
        """Returns how many ranks of this node write a part of each checkpoint."""
        return 1

    def gather_weights(self, model: Any) -> dict[str, Any] | None:
        """Returns the whole model's weights for rank 0 to save; None if its own model has them already."""
        return None


class ShardedMesh(Mesh):
    """Ranks that each hold a shard of the weights (FSDP). Every forward pass gathers them, and so needs all ranks."""

    rank_can_act_alone = False

    def forward_passes(self, micro_batches: Sequence[int], has_backward: bool) -> int:
        return max(micro_batches)

    def input_device(self, model: Any) -> torch.device:
        return self.device  # The shards may lie in host memory.

    def joint_pass(self) -> AbstractContextManager[object]:
        return self._heartbeat.waiting()

    @contextmanager
    def uneven_passes(self, model: Any, may_gather: bool) -> Iterator[None]:
        with internals.gathered(model) if may_gather else self._announcing_passes(model):
            yield

    @contextmanager
    def _announcing_passes(self, model: Any) -> Iterator[None]:
        """Announces each pass to the other ranks. One that has finished makes spare passes until all have."""

        def announce(*_: Any) -> None:
            self.all_gather(True)

        def make_spare_passes() -> None:
            token = torch.zeros(1, 1, dtype=torch.long, device=self.device)
            with torch.no_grad():
                while any(self.all_gather(False)):
                    model(input_ids=token, use_cache=False)

        try:
            with model.register_forward_pre_hook(announce, prepend=True):
                yield
        except (Refusal, Interrupted):  # These come between passes, and the ranks will end the step together.
            make_spare_passes()
            raise
        make_spare_passes()

    def checkpoint_writers_on_node(self) -> int:
        return self._local_world

    def gather_weights(self, model: Any) -> dict[str, Any]:
        """Gathers one weight at a time into rank 0's host memory. Tied ones stay one tensor, and so are saved once."""
        shards = model.state_dict(keep_vars=True)
        gathered = {}
        for shard in shards.values():
            if id(shard) not in gathered:
                value = shard.detach().to(self.device)
                with self._heartbeat.waiting():
                    value = value.full_tensor() if isinstance(value, DTensor) else value
                    gathered[id(shard)] = value.cpu() if self.rank == 0 else None
        vars(model.config).pop("distributed_config", None)  # The saved model is to load in one process.
        return {name: gathered[id(shard)] for name, shard in shards.items()}


def mesh_type(plan: Plan) -> type[Mesh]:
    return ShardedMesh if plan.strategy == "fsdp" else Mesh
