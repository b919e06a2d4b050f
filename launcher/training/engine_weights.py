"""Writes the weights that are being trained in a form that vLLM loads."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from safetensors.torch import save_file
from torch import Tensor

from ftlaunch.common.serialization import write_json
from ftlaunch.model import internals
from ftlaunch.model.loading import DTYPES
from ftlaunch.model.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ftlaunch.training.context import Context


@torch.no_grad()
def write_weights(context: Context, model: Any, folder: Path) -> None:
    """Writes an adapter, or else all weights in the precision of the forward pass. Every rank must call it."""
    internals.reshard(model)
    if context.config.lora.enabled:
        if context.rank == 0:
            write_adapter(model, folder)
        return
    with context.heartbeat.waiting():
        context.mesh.save_model(model, folder if context.rank == 0 else None, DTYPES[context.plan.precision])


def write_adapter(model: Any, folder: Path) -> None:
    """Writes a plain LoRA adapter with a scale of 1, which has all that is trained."""
    tensors = dict(_adapter_tensors(model))
    rank = max(min(each.shape) for each in tensors.values())
    targets = sorted({name.split(".lora_")[0].rpartition(".")[2] for name in tensors})
    folder.mkdir()
    save_file({name: each.float().cpu().contiguous() for name, each in tensors.items()}, folder / ADAPTER_WEIGHTS)
    write_json(folder / ADAPTER_CONFIG, {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": targets})


def _adapter_tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    for name, layer in model.named_modules():
        if isinstance(layer, LoraLayer):
            yield f"{name}.lora_A.weight", layer.lora_A["default"].weight
            yield f"{name}.lora_B.weight", layer.lora_B["default"].weight * layer.scaling["default"]
        elif isinstance(layer, TrainableTokensLayer) and name.endswith(".token_adapter"):
            yield from _token_rows_as_adapter(name.removesuffix(".token_adapter"), layer)


def _token_rows_as_adapter(name: str, layer: Any) -> Iterator[tuple[str, Tensor]]:
    """vLLM knows no trained rows. But their change is a product of two thin matrices, one of which picks the tokens."""
    table = layer.base_layer.weight
    ids = torch.tensor(layer.token_indices["default"], device=table.device)
    change = layer.trainable_tokens_delta["default"].to(table).float() - table[ids].float()
    picks = torch.nn.functional.one_hot(ids, len(table))
    if isinstance(layer.base_layer, torch.nn.Embedding):
        yield f"{name}.lora_embedding_A", picks
        yield f"{name}.lora_embedding_B", change.T
    else:
        yield f"{name}.lora_A.weight", change
        yield f"{name}.lora_B.weight", picks.T
