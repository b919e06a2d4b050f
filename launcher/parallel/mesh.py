"""The ranks of a run, and all that training must do differently when they shard the weights."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from ftlaunch.failures.causes import Interrupted
from ftlaunch.findings import Refusal
from ftlaunch.model import internals, tensors
from ftlaunch.parallel.distributed import connect, context_group, host_group, set_up_device
from ftlaunch.parallel.whole_weights import save_in_files, split_into_files
from ftlaunch.planning.plan import Plan
from ftlaunch.processes.heartbeat import HeartbeatWriter, Phase

T = TypeVar("T")


class Mesh:
    """One or more ranks, each of which holds the whole model and takes its share of each batch.

    Under context parallelism, the neighbours in a `context_group` take the same share. Each of them returns the loss
    of all of it, so a mean over all ranks is still the mean over the batch.
    """

    rank_can_act_alone = True
    """Whether one rank may make a plain forward pass, as for generation, without the others."""

    def __init__(self, plan: Plan, rank: int, local_rank: int, local_world: int, heartbeat: HeartbeatWriter) -> None:
        """Sets up this rank's device, and connects to the other ranks. `local_world` counts those on this node."""
        self.rank = rank
        self.world = plan.processes
        self.data_rank = rank // plan.context_parallel
        """Which share of each batch this rank takes, among `data_world`."""
        self.data_world = plan.data_parallel
        self.context_group = None
        self.device = set_up_device(plan, local_rank)
        self._plan = plan
        self._local_world = local_world
        self._heartbeat = heartbeat
        self._host_group = None
        if self.world > 1:
            heartbeat.beat(Phase.CONNECTING)  # The watchdog gives this phase little time.
            connect(plan, self.device)
            self._host_group = host_group(plan, self.device)
            self.context_group = context_group(plan)
            heartbeat.beat(Phase.LOADING)

    def all_gather(self, value: T) -> list[T]:
        """Returns every rank's value, in order of rank. Every rank must call it."""
        values = [value] * self.world
        if self.world > 1:
            with self._heartbeat.waiting():
                dist.all_gather_object(values, value, self._host_group)
        return values

    def of_each_share(self, by_rank: Sequence[T]) -> Sequence[T]:
        """Keeps one of the values of the ranks that take the same share of a batch."""
        return by_rank[:: self._plan.context_parallel]

    def accumulating(self, trainer: Any, is_last: bool) -> AbstractContextManager[object]:
        """Goes around each of a step's passes. After the last, all ranks have the mean of their gradients."""
        model = trainer.model_wrapped
        return model.no_sync() if isinstance(model, DistributedDataParallel) and not is_last else nullcontext()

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

    def save_model(self, model: Any, folder: Path | None, dtype: torch.dtype | None = None) -> None:
        """Saves all of a model's weights, in `dtype` if given. Rank 0 gives the folder, and the others None."""
        if folder:
            save_in_files(model, folder, self._files(model, dtype))

    def _files(self, model: Any, dtype: torch.dtype | None) -> Iterator[dict[str, Any]]:
        """Yields each file's weights, in rank 0's host memory. Tied ones stay one tensor, and so are saved once."""
        for weights in split_into_files(model.state_dict(keep_vars=True)):
            copies: dict[int, Any] = {}
            for weight in weights.values():
                if id(weight) not in copies:
                    self._heartbeat.beat()
                    whole = self._whole(weight.detach())
                    kind = dtype if whole.is_floating_point() else None
                    copies[id(weight)] = whole.to("cpu", kind) if self.rank == 0 else None
            yield {name: copies[id(weight)] for name, weight in weights.items()}

    def _whole(self, weight: torch.Tensor) -> torch.Tensor:
        return weight


class ShardedMesh(Mesh):
    """Ranks that each hold a shard of the weights (FSDP). Every forward pass gathers them, and so needs all ranks."""

    rank_can_act_alone = False

    @contextmanager
    def accumulating(self, trainer: Any, is_last: bool) -> Iterator[None]:
        """Each pass reduces its gradients to shards, which keeps them small. Replicas average theirs only once."""
        if self._plan.replicas > 1 and not self._plan.offload:  # Meanwhile, FSDP would keep the sums on the GPU.
            internals.transformers_model(trainer.model).set_requires_all_reduce(is_last)
        with internals.without_averaging(trainer):
            yield
        if is_last:
            self._average_adapter(trainer.model)

    def _average_adapter(self, model: Any) -> None:
        """Averages the gradients of weights that are not sharded, in one order: backward passes differ in theirs."""
        whole = {name: each for name, each in tensors.trainable(model).items() if not isinstance(each, DTensor)}
        if not whole:
            return
        unused = set.intersection(*self.all_gather({name for name, weight in whole.items() if weight.grad is None}))
        reductions = []
        for weight in (weight for name, weight in whole.items() if name not in unused):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            reductions.append(dist.all_reduce(weight.grad, dist.ReduceOp.AVG, async_op=True))
        for reduction in reductions:
            reduction.wait()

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

    def save_model(self, model: Any, folder: Path | None, dtype: torch.dtype | None = None) -> None:
        vars(model.config).pop("distributed_config", None)  # The saved model is to load in one process.
        if folder:
            super().save_model(model, folder, dtype)
        else:
            list(self._files(model, dtype))  # This rank only gives its shards.

    def _whole(self, weight: torch.Tensor) -> torch.Tensor:
        value = weight.to(self.device)
        with self._heartbeat.waiting():
            return value.full_tensor() if isinstance(value, DTensor) else value


def mesh_type(plan: Plan) -> type[Mesh]:
    return ShardedMesh if plan.strategy == "fsdp" else Mesh
