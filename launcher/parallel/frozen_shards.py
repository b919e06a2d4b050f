"""FSDP for a model whose weights stay frozen under an adapter, in 4 bits or not.

Each rank keeps only its rows of a weight from the moment that it is loaded and quantized. The linear layers and experts
of the text's blocks are sharded. All else stays whole, so peft can train the rows of new tokens, or whole modules.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from ftlaunch.model.experts import fused_experts
from ftlaunch.model.layers import is_inside, linear_layers, text_blocks
from ftlaunch.model.streaming import mark_loaded
from ftlaunch.planning.plan import Plan

STORAGE = torch.float32
"""The type that packed bytes go by: torch 2.11 shards only floats, and peft rounds a new adapter to this type."""


class ShardedLinear4bit(nn.Linear):
    """bitsandbytes' layer with a plain weight. Its own keeps the scales on the weight, which FSDP replaces."""

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.in_features, layer.out_features, bias=False, device="meta")
        self.weight = layer.weight
        self.bias = layer.bias
        self.quant_state = layer.quant_state

    def forward(self, inputs: Tensor) -> Tensor:
        from bitsandbytes import matmul_4bit

        dtype = self.quant_state.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        outputs: Tensor = matmul_4bit(inputs.to(dtype), self.weight.view(torch.uint8), self.quant_state, bias=bias)
        return outputs.to(inputs.dtype)


class FrozenShards:
    def __init__(self, empty: Any, whole: Iterable[str], device: torch.device, plan: Plan) -> None:
        """`empty` is the model on the meta device, and `whole` are modules that must not be sharded."""
        self._device = device
        self._plan = plan
        self._blocks = text_blocks(empty)
        names = [*(f"{name}.weight" for name, _ in linear_layers(empty)), *fused_experts(empty)]
        self._names = {name for name in names if is_inside(name, self._blocks) and not is_inside(name, whole)}
        self._shapes: dict[str, torch.Size] = {}

    def keep_own_rows(self, model: Any, name: str) -> None:
        """For `after_each_weight`."""
        if name not in self._names:
            return
        path, _, leaf = name.rpartition(".")
        if nn.utils.parametrize.is_parametrized(model.get_submodule(path), leaf):
            path = f"{path}.parametrizations.{leaf}"
            leaf = "original"
        module = model.get_submodule(path)
        values = (weight := getattr(module, leaf)).data
        if values.dtype == torch.uint8:
            if values.numel() % STORAGE.itemsize:
                return
            if hasattr(weight, "quant_state"):
                module.quant_state = weight.quant_state
            values = values.flatten().view(STORAGE)[:, None]
        self._shapes[f"{path}.{leaf}"] = values.shape
        own = self._own_rows(values).to("cpu" if self._plan.offload else self._device, copy=True)
        setattr(module, leaf, nn.Parameter(own, requires_grad=False))
        mark_loaded(module)

    def shard(self, model: Any) -> None:
        """Hands the loaded model to FSDP, a block at a time."""
        plan = self._plan
        mesh = init_device_mesh(self._device.type, (plan.replicas, plan.shards), mesh_dim_names=("replicas", "shards"))
        options: dict[str, Any] = {
            "mesh": mesh["shards"],  # Frozen weights have no gradient for the replicas to average.
            "offload_policy": CPUOffloadPolicy() if plan.offload else OffloadPolicy(),
        }
        model.requires_grad_(False)
        for path in self._blocks:
            sharded = {self._widen(model, name) for name in self._shapes if is_inside(name, [path])}
            block = model.get_submodule(path)
            fully_shard(block, ignored_params=set(block.parameters()) - sharded, reshard_after_forward=True, **options)
        fully_shard(
            model, ignored_params={each for each in model.parameters() if type(each) is nn.Parameter}, **options
        )
        # With this the Trainer makes the adapter the same on all ranks, and does not wrap the model in DDP.
        model._is_distributed_loading_by_transformers = True

    def _widen(self, model: Any, name: str) -> nn.Parameter:
        """Gives a weight its whole shape again. FSDP takes this rank's rows from it, and reads no others."""
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        if type(module).__name__ == "Linear4bit":
            model.set_submodule(path, module := ShardedLinear4bit(module))
        own = getattr(module, leaf)
        whole = nn.Parameter(own.new_empty(self._shapes[name], device=self._device), requires_grad=False)
        self._own_rows(whole).copy_(own)
        setattr(module, leaf, whole)
        return whole

    def _own_rows(self, whole: Tensor) -> Tensor:
        count = math.ceil(len(whole) / self._plan.shards)
        return whole[dist.get_rank() % self._plan.shards * count :][:count]
