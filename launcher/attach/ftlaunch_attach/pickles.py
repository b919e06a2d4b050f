"""Keeps a checkpoint that may have come from a mirror from running code as it is loaded."""

from __future__ import annotations

import os
import pickle
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from .patching import override

INDEX_PARTS = {
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.distributed.checkpoint.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("BytesStorageMetadata", "ChunkStorageMetadata", "TensorStorageMetadata"),
    ),
    "pathlib": ("PosixPath",),
    "pathlib._local": ("PosixPath",),
}
"""What the index of a sharded checkpoint is made of. torch reads that with `pickle` itself."""


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in INDEX_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"a checkpoint from a mirror may hold only weights, not {module}.{name}")
        return super().find_class(module, name)


@contextmanager
def only_weights() -> Iterator[None]:
    """Within it, `torch.load` and `pickle.load` build no objects but tensors, whatever their callers ask for."""
    forced = {"TORCH_FORCE_WEIGHTS_ONLY_LOAD": "1", "TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "0"}
    with ExitStack() as stack:
        stack.callback(os.environ.update, {name: os.environ[name] for name in forced if name in os.environ})
        for name, value in forced.items():
            os.environ[name] = value
            stack.callback(os.environ.pop, name, None)
        override(stack, pickle, load=lambda file, **_: _IndexUnpickler(file).load())
        yield
