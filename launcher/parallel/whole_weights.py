"""Saves all of a model's weights one file at a time, so that no host has to hold them together."""

import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ftlaunch.common.serialization import write_json
from ftlaunch.model.tensor_files import size_of, stored_tensors

FILE_BYTES = 2**32
"""Of one file of weights, unless a single layer is larger."""
LAYER = re.compile(r".*?\.\d+(?=\.)|.*(?=\.)|.*")
"""A weight's numbered block, or else its module."""


def split_into_files(weights: dict[str, Tensor]) -> list[dict[str, Tensor]]:
    """Keeps tied weights together, and those of a layer: transformers may store several of them as one."""
    layers: dict[str, dict[str, Tensor]] = {}
    layer_of: dict[int, str] = {}
    for name, weight in weights.items():
        layer = layer_of.setdefault(id(weight), LAYER.findall(name)[0])
        layers.setdefault(layer, {})[name] = weight
    files: list[dict[str, Tensor]] = []
    for own in layers.values():
        if not files or size_of(files[-1]) + size_of(own) > FILE_BYTES:
            files.append({})
        files[-1] |= own
    return files


def save_in_files(model: Any, folder: Path, files: Iterator[dict[str, Tensor]]) -> None:
    """Saves a model as transformers would, holding the weights of only one of `files` at a time."""
    written: list[Path] = []
    for weights in files:
        model.save_pretrained(folder, state_dict=weights, max_shard_size=sys.maxsize)
        weights.clear()
        written.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{len(written)}"))
    if len(written) == 1:
        written[0].rename(folder / SAFE_WEIGHTS_NAME)
        return

    file_of = {}
    size = 0
    for number, part in enumerate(written, start=1):
        path = part.rename(folder / f"model-{number:05d}-of-{len(written):05d}.safetensors")
        for name, tensor in stored_tensors(path).items():
            file_of[name] = path.name
            size += math.prod(tensor.shape) * tensor.dtype.itemsize
    write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": {"total_size": size}, "weight_map": file_of})
