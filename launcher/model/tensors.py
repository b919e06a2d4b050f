"""The tensors of a checkpoint: trainable weights and optimizer state, as safetensors. No pickle is ever read.

Rank 0 writes what every rank holds alike. Under FSDP each rank also writes its shards, which are consecutive rows,
so a checkpoint loads on any number of processes. Replicas of the shards divide that work among them.
"""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.model.tensor_files import StoredTensor, stored_tensors

Tree = dict[str, Any]
ADAPTER_KEY = re.compile(r"model/base_model\.model\.(.+)\.lora_A\.default\.weight")


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def adapted_layers(folder: Path) -> list[str]:
    """Returns the layers that have an adapter in this checkpoint. A run keeps those that it began with."""
    keys = stored_tensors(min(folder.glob("rank-*.safetensors")))
    return [found[1] for key in sorted(keys) if (found := ADAPTER_KEY.fullmatch(key))]


def has_token_rows(folder: Path) -> bool:
    return any("trainable_tokens_delta" in key for key in stored_tensors(min(folder.glob("rank-*.safetensors"))))


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def require_finite(tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        values = local(tensor.detach())
        if values.is_floating_point() and values.numel() and not all(end.isfinite() for end in values.aminmax()):
            raise NonFiniteError(f"{name} holds a NaN or an infinity")


def _optimized_names(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> list[str]:
    """Returns the weights' names in the order of the optimizer's own numbering."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    return [names[id(weight)] for group in optimizer.param_groups for weight in group["params"]]


def share_of_rank(model: Any, optimizer: Any, rank: int) -> tuple[dict[str, Tensor], Tree]:
    """Returns the tensors that this rank writes, not copied, and the optimizer's values that are not tensors."""
    tensors: dict[str, Tensor] = {f"model/{name}": weight for name, weight in trainable(model).items()}
    scalars: Tree = {}

    def collect(prefix: str, tree: Tree) -> None:
        for key, value in tree.items():
            if isinstance(value, dict):
                collect(f"{prefix}/{key}", value)
            else:
                (tensors if isinstance(value, Tensor) else scalars)[f"{prefix}/{key}"] = value

    names = _optimized_names(model, optimizer)
    collect("optimizer", {names[number]: state for number, state in optimizer.state_dict()["state"].items()})
    largest_first = sorted(tensors, key=lambda name: (-tensors[name].numel(), name))
    mine = [name for number, name in enumerate(largest_first) if _is_writer(rank, tensors[name], number)]
    return {name: local(tensors[name].detach()) for name in mine}, scalars


def _is_writer(rank: int, tensor: Tensor, number: int) -> bool:
    """Says whether a rank writes its part of the tensor with this number. Replicas take turns."""
    if not isinstance(tensor, DTensor):
        return rank == 0
    shards = tensor.device_mesh.shape[-1]
    return rank // shards == number % (tensor.device_mesh.size() // shards)


@torch.no_grad()
def read_tensors(folder: Path, model: Any, optimizer: Any = None, scalars: Tree | None = None) -> None:
    """Loads a checkpoint into the model's trainable weights, and into the optimizer if there is one."""
    weights = trainable(model)
    files = [stored_tensors(path) for path in sorted(folder.glob("rank-*.safetensors"))]
    stored = {key: [file[key] for file in files if key in file] for key in set().union(*files)}
    shapes = {key.removeprefix("model/"): _shape(parts) for key, parts in stored.items() if key.startswith("model/")}
    if others := shapes.items() ^ {name: tuple(weight.shape) for name, weight in weights.items()}.items():
        raise ValueError(f"{folder} does not hold this model's weights: see {min(others)[0]}")
    for name, weight in weights.items():
        _fill(weight, stored[f"model/{name}"])
    if optimizer is None:
        return
    optimizer.state.clear()  # The device may have no room for two of them.
    states: Tree = {}
    for key in sorted({*(key for key in stored if key.startswith("optimizer/")), *(scalars or {})}):
        _, name, *path, leaf = key.split("/")
        state = states.setdefault(name, {})
        for section in path:
            state = state.setdefault(section, {})
        state[leaf] = _read_state(stored[key], weights[name]) if key in stored else (scalars or {})[key]
    numbered = {
        number: states[name] for number, name in enumerate(_optimized_names(model, optimizer)) if name in states
    }
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})


def _shape(parts: list[StoredTensor]) -> tuple[int, ...]:
    return parts[0].shape and (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _read_state(parts: list[StoredTensor], weight: Tensor) -> Tensor:
    """Reads straight to where the weight is, and sharded as it is. Counters stay on the host."""
    shape = _shape(parts)
    dtype = parts[0].dtype
    if shape and shape == weight.shape:
        return _fill(torch.empty_like(weight, dtype=dtype, requires_grad=False), parts)
    return _fill(torch.empty(shape, dtype=dtype, device=weight.device if shape else "cpu"), parts)


def _fill(tensor: Tensor, parts: list[StoredTensor]) -> Tensor:
    """Reads this rank's rows, from whichever files hold them."""
    own = torch.atleast_1d(local(tensor))
    start = 0
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh  # Its last dimension is that of the shards.
        start = mesh.get_local_rank(mesh.ndim - 1) * -(-len(tensor) // mesh.shape[-1])
    rows = own.contiguous()
    for part in parts:
        count = part.shape[0] if part.shape else 1
        part.read_into(rows[max(0, -start) : max(0, count - start)], max(0, start))
        start -= count
    own.copy_(rows)  # Nothing to do unless the weight is stored transposed.
    return tensor
