"""Tells one model from another by its weights, though a script may draw some of them anew at each start."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from .ranks import is_sharded, local_part

SAMPLES = 4096
CHUNK = 2**24
LARGEST_SEED = 2**32
"""A seed that nobody has set is a random number of 53 bits or more."""


class _Draws:
    """Notes whether any weight was made before torch had been given a seed."""

    is_watching = False
    were_unseeded = False


def watch_draws() -> None:
    def note(*_: Any) -> None:
        _Draws.were_unseeded |= torch.initial_seed() >= LARGEST_SEED

    if not _Draws.is_watching:
        _Draws.is_watching = True
        torch.nn.modules.module.register_module_parameter_registration_hook(note)


def weight_digests(model: Any, world_size: int) -> dict[str, str]:
    """Returns digests of the weights from files, of a trained adapter, and of the rest if a seed has fixed them."""
    loaded = _loaded_weights(model)
    embeddings = {module.num_embeddings for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    is_adapter_drawn = any(
        getattr(adapter, "init_lora_weights", True) not in (True, "gaussian")
        for adapter in getattr(model, "peft_config", {}).values()
    )
    digests = {part: hashlib.blake2b(digest_size=8) for part in ("loaded", "adapter", "rest")}
    for name, weight in model.named_parameters():
        values = local_part(weight.data)
        if name in loaded:
            is_resizable = weight.ndim > 0 and len(weight) in embeddings
            kept = len(values) // 2 if is_resizable else None  # The rows of added tokens are drawn at random.
            digests["loaded"].update(_checksum(values if kept is None else values[:kept]))
            digests["rest"].update(b"" if kept is None else _checksum(values[kept:]))
        elif "lora_B" in name and not is_adapter_drawn:
            digests["adapter"].update(_checksum(values))
        elif weight.requires_grad or not loaded:
            digests["rest"].update(_checksum(values))
    if _Draws.were_unseeded or torch.initial_seed() >= LARGEST_SEED:
        del digests["rest"]
    # Each way to shard gives other digests, which are not compared with each other.
    shards = f", 1 of {world_size} shards" if any(map(is_sharded, model.parameters())) else ""
    return {f"the model/{part}{shards}": digest.hexdigest() for part, digest in digests.items()}


def checksums(model: Any) -> dict[str, bytes]:
    return {name: _checksum(local_part(weight.data)) for name, weight in model.named_parameters()}


def digest_of_changes(before: dict[str, bytes], after: dict[str, bytes]) -> str:
    """Returns a digest of the weights that differ between two results of `checksums`."""
    changed = [checksum for name, checksum in after.items() if before.get(name, checksum) != checksum]
    return hashlib.blake2b(b"".join(changed), digest_size=8).hexdigest()


def _loaded_weights(model: Any) -> set[str]:
    """Names the weights that `from_pretrained` has read. transformers 5 marks them; before, the backbone stands in."""
    named = dict(model.named_parameters())
    marked = {name for name, weight in named.items() if getattr(weight, "_is_hf_initialized", False)}
    if marked:
        return marked
    backbones = [
        module.base_model
        for module in model.modules()
        if getattr(module, "base_model_prefix", "") and vars(module).get("name_or_path")
    ]
    inside = {id(weight) for backbone in backbones[-1:] for weight in backbone.parameters()}
    return {
        name
        for name, weight in named.items()
        if id(weight) in inside and not any(word in name for word in ("pooler", "lora_", ".default"))
    }


def _checksum(tensor: Any) -> bytes:
    """Adds up all bytes where they are, which is fast on a GPU, and takes a sample, which also shows their order."""
    if tensor.is_meta or type(tensor) is not torch.Tensor or tensor.is_quantized or tensor.is_sparse:
        return str(tuple(tensor.shape)).encode()
    values = tensor.reshape(-1).contiguous()
    words = values.view({1: torch.uint8, 2: torch.int16}.get(values.element_size(), torch.int32))
    total = sum(int(chunk.sum(dtype=torch.int64)) for chunk in words.split(CHUNK))
    sample = words[:: max(1, len(words) // SAMPLES)]
    return f"{total},".encode() + bytes(sample.cpu().numpy().tobytes())
