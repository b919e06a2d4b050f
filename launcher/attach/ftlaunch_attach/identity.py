"""What a Trainer learns from, so that a restart finds its checkpoints and a resume with other inputs is refused.

The supervisor compares the entries that two identities share. A name's part after a slash is not shown.
"""

from __future__ import annotations

import dataclasses
import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments

from .rows import Rows
from .shards import has_own_shards
from .weights import weight_digests

SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "weight_decay"),
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "seed", "data_seed"),
    *("label_smoothing_factor", "neftune_noise_alpha", "beta", "loss_type", "max_length", "num_generations"),
    *("train_sampling_strategy", "group_by_length", "dataloader_drop_last", "metric_for_best_model"),
)
ONLY_EXECUTION = re.compile(r"vllm|log|print|proc|worker|batch|port|cache|offload|time|eval|save|token_id|^_")
"""In the names of numbers that do not change what is learned, or that the Trainer itself sets."""


def identity_of(trainer: Any, rows: Rows, held_out: list[Rows], own_checkpoint: Any) -> dict[str, str]:
    """`own_checkpoint` is what the script gave as `resume_from_checkpoint`."""
    args = trainer.args
    model = trainer.model
    given = args.to_dict()
    identity = {name: str(given[name]) for name in SETTINGS if name in given}
    common = {field.name for field in dataclasses.fields(TrainingArguments)}
    identity |= _numbers({field.name: given.get(field.name) for field in dataclasses.fields(args)}, without=common)
    identity["the global batch"] = str(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)
    if has_own_shards(trainer):
        identity["the number of shards"] = str(args.world_size)
    identity["the kind of trainer"] = type(trainer).__name__
    identity |= rows.identity("the data")
    for index, part in enumerate(held_out if args.metric_for_best_model else []):  # They choose the result.
        identity |= part.identity(f"the held-out data/{index}")
    identity["the model"] = _outline(model)
    identity |= _starting_weights(model, args, own_checkpoint)
    settings = _numbers(getattr(getattr(model, "config", None), "__dict__", {}))
    identity |= {f"config.{name}": value for name, value in settings.items()}
    for name, adapter in getattr(model, "peft_config", {}).items():
        for key in ("lora_alpha", "lora_dropout"):
            identity[f"{name}.{key}"] = str(getattr(adapter, key, None))
    return identity


def _numbers(settings: dict[str, Any], without: Any = ()) -> dict[str, str]:
    return {
        name: str(value)
        for name, value in settings.items()
        if isinstance(value, (int, float)) and name not in without and not ONLY_EXECUTION.search(name)
    }


def _starting_weights(model: Any, args: Any, own_checkpoint: Any) -> dict[str, str]:
    """A script that resumes by itself may have built its model or adapter from its own checkpoint."""
    digests = weight_digests(model, args.world_size)
    if not own_checkpoint:
        return digests
    source = Path(getattr(model, "name_or_path", None) or "/").absolute()
    if source.is_relative_to(Path(args.output_dir).absolute()) and (source / "trainer_state.json").exists():
        return {}
    return {name: digest for name, digest in digests.items() if "/loaded" in name}


def _outline(model: Any) -> str:
    """The trainable weights' names and shapes, and the beginning of a frozen matrix from the model's middle."""
    named = list(model.named_parameters())
    digest = hashlib.blake2b(str([(name, tuple(each.shape)) for name, each in named if each.requires_grad]).encode())
    frozen = [
        each for _, each in named if not each.requires_grad and each.ndim == 2 and type(each.data) is torch.Tensor
    ]
    for weight in frozen[len(frozen) // 2 :][:1]:
        if not weight.is_meta:
            digest.update(weight.data.flatten()[:4096].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
