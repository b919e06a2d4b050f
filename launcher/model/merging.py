"""Makes one plain model of a base and its adapter, in 16 bits too, and keeps what the adapter has learned."""

import re
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from safetensors import safe_open
from torch.nn.utils import parametrize

from ftlaunch.model import internals
from ftlaunch.model.experts import Unpacking
from ftlaunch.model.loading import load_adapter
from ftlaunch.model.rounding import round_stochastically
from ftlaunch.model.source import ADAPTER_WEIGHTS


def merged(adapted: Any) -> Any:
    """Merges a peft model's adapter. Each layer is merged in fp32 and rounded back, so one is in fp32 at a time."""
    for name, layer in adapted.named_modules():
        if isinstance(layer, LoraLayer):
            weights = dict(layer.get_base_layer().named_parameters(prefix=name))
            dtypes = {key: weight.dtype for key, weight in weights.items()}
            for weight in weights.values():
                weight.data = weight.data.float()
            layer.merge()
            for key, weight in weights.items():
                weight.data = round_stochastically(weight.data, dtypes[key], key)
    return adapted.merge_and_unload()


def merge_adapter(model: Any, adapter: str | Path) -> Any:
    """Loads an adapter's folder onto a model on the CPU and merges it."""
    fit_embedding(model, adapter)
    return merged(load_adapter(model, adapter))


def fit_embedding(model: Any, adapter: str | Path) -> None:
    """Grows a model's embedding if the adapter's has grown."""
    with safe_open(Path(adapter) / ADAPTER_WEIGHTS, "pt") as file:
        hidden = model.get_input_embeddings().weight.shape[1]
        tables = [name for name, module in model.named_modules() if module is model.get_input_embeddings()]
        whole = (name for name in file.keys() if "lora_" not in name and f".{tables[0]}." in name)  # noqa: SIM118
        shapes = (file.get_slice(name).get_shape() for name in whole)
        rows = max((shape[0] for shape in shapes if shape[1:] == [hidden]), default=0)
    if rows > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(rows, mean_resizing=False)


def round_model(model: Any, dtype: torch.dtype) -> None:
    """Rounds a model's weights to `dtype`, except for those that transformers loads in fp32 whatever is asked."""
    kept = internals.fp32_modules(model, dtype)
    for name, weight in model.named_parameters():
        if weight.is_floating_point() and not any(re.search(pattern, name) for pattern in kept):
            weight.data = round_stochastically(weight.data, dtype, name)


def dequantize(model: Any) -> None:
    """Replaces quantized weights, fused experts included, with the values that they stand for."""
    for module in list(model.modules()):
        for name, steps in list(getattr(module, "parametrizations", {}).items()):
            if isinstance(steps[0], Unpacking):
                values = getattr(module, name)
                parametrize.remove_parametrizations(module, name, leave_parametrized=False)
                setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
    model.dequantize()
