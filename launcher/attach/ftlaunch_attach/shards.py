"""Saves and loads what transformers' Trainer cannot: a model that was sharded before it got there."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from .ranks import is_sharded, local_part


def has_own_shards(trainer: Any) -> bool:
    """Returns whether the script has sharded the model, through `distributed_config` or `fully_shard`."""
    return not trainer.is_fsdp_enabled and any(map(is_sharded, trainer.model.parameters()))


def reshard(model: Any) -> None:
    """After an evaluation, FSDP may still hold whole weights in place of the shards."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()


def local_weights(model: Any, names: set[str]) -> dict[str, Any]:
    return {name: local_part(tensor.data) for name, tensor in _tensors(model) if name in names}


def load_local_weights(model: Any, saved: dict[str, Any]) -> None:
    with torch.no_grad():
        for name, tensor in _tensors(model):
            if name in saved:
                local_part(tensor).copy_(saved[name])


def local_optimizer_state(optimizer: Any) -> dict[str, Any]:
    saved = optimizer.state_dict()
    state = {
        index: {name: (local_part(value), is_sharded(value)) for name, value in values.items()}
        for index, values in saved["state"].items()
    }
    return {"state": state, "param_groups": saved["param_groups"]}


def load_local_optimizer_state(optimizer: Any, saved: dict[str, Any]) -> None:
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    state = {
        index: {name: _like(weights[index], value) if sharded else value for name, (value, sharded) in values.items()}
        for index, values in saved["state"].items()
    }
    optimizer.load_state_dict({"state": state, "param_groups": saved["param_groups"]})


def _like(weight: Any, shard: Any) -> Any:
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())


def _tensors(model: Any) -> Iterator[tuple[str, Any]]:
    yield from model.named_parameters()
    yield from model.named_buffers()
