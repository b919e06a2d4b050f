"""The tensors of a checkpoint: trainable weights and optimizer state, as safetensors. No pickle is ever read.

Rank 0 writes what every rank holds alike. Under FSDP each rank also writes its shards, which are consecutive rows,
so a checkpoint loads on any number of processes.
"""

import re
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from ftlaunch.failures.causes import NonFiniteError

Tree = dict[str, Any]
ADAPTER_KEY = re.compile(r"model/base_model\.model\.(.+)\.lora_A\.default\.weight")


def trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def adapted_layers(folder: Path) -> list[str]:
    """Returns the layers that have an adapter in this checkpoint. A run keeps those that it began with."""
    with safe_open(min(folder.glob("rank-*.safetensors")), "pt") as file:
        return [found[1] for key in file.keys() if (found := ADAPTER_KEY.fullmatch(key))]  # noqa: SIM118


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


def write_tensors(folder: Path, model: Any, optimizer: Any, rank: int) -> tuple[Path | None, Tree]:
    """Writes this rank's share. Returns its file, if it has one, and the optimizer's values that are not tensors."""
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
    require_finite(tensors)
    mine, seen = {}, set()
    for name, tensor in tensors.items():
        if rank == 0 or isinstance(tensor, DTensor):
            values = local(tensor.detach()).contiguous()
            # 8-bit optimizers share one lookup table between all weights, and safetensors refuses shared memory.
            mine[name] = values.clone() if values.data_ptr() in seen else values
            seen.add(values.data_ptr())
    if not mine:
        return None, scalars
    path = folder / f"rank-{rank:05d}.safetensors"
    save_file(mine, path)
    return path, scalars


@torch.no_grad()
def read_tensors(folder: Path, model: Any, optimizer: Any = None, scalars: Tree | None = None) -> None:
    """Loads a checkpoint into the model's trainable weights, and into the optimizer if there is one."""
    weights = trainable(model)
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in sorted(folder.glob("rank-*.safetensors"))]
        keys = [set(file.keys()) for file in files]

        def read(name: str, like: Tensor) -> Tensor:
            return _assemble(
                [file.get_tensor for file, own in zip(files, keys, strict=True) if name in own], name, like
            )

        stored = {key.removeprefix("model/") for key in keys[0] if key.startswith("model/")}
        if stored != weights.keys():
            raise ValueError(f"{folder} does not hold this model's weights: see {min(stored ^ weights.keys())}")
        for name, weight in weights.items():
            local(weight).copy_(local(read(f"model/{name}", weight)))
        if optimizer is None:
            return
        states: Tree = {}
        for key in sorted({*(key for key in keys[0] if key.startswith("optimizer/")), *(scalars or {})}):
            _, name, *path, leaf = key.split("/")
            state = states.setdefault(name, {})
            for section in path:
                state = state.setdefault(section, {})
            state[leaf] = read(key, weights[name]) if key in keys[0] else (scalars or {})[key]
    numbered = {
        number: states[name] for number, name in enumerate(_optimized_names(model, optimizer)) if name in states
    }
    optimizer.load_state_dict({"state": numbered, "param_groups": optimizer.state_dict()["param_groups"]})


def _assemble(readers: list[Callable[[str], Tensor]], name: str, like: Tensor) -> Tensor:
    """Returns the stored tensor, sharded as `like` is if it has that shape."""
    pieces = [read(name) for read in readers]  # These map the files: only the rows used below are really read.
    if len(pieces) == 1 and (not isinstance(like, DTensor) or pieces[0].shape != like.shape):
        return pieces[0].clone()
    if not isinstance(like, DTensor):
        return torch.cat(pieces)
    mesh = like.device_mesh
    size = -(-len(like) // mesh.size())
    start, rows = mesh.get_local_rank() * size, []
    for piece in pieces:
        rows.append(piece[max(0, start) : max(0, start + size)])
        start -= len(piece)
    # Built from `like`, so that it stays on the host when the shards are offloaded.
    sharded = torch.empty_like(like, requires_grad=False)
    local(sharded).copy_(torch.cat(rows))
    return sharded
