"""What a script learns from, so that a resume with other data or settings can be refused."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from .rows import Rows

SETTINGS = (
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio", "weight_decay"),
    *("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon", "max_grad_norm", "seed", "data_seed"),
    *("label_smoothing_factor", "neftune_noise_alpha", "beta", "loss_type", "max_length", "num_generations"),
)
DATA, MODEL = "the data", "the model"


def identity_of(trainer: Any, rows: Rows) -> dict[str, str]:
    args, given = trainer.args, trainer.args.to_dict()
    identity = {name: str(given[name]) for name in SETTINGS if name in given}
    identity["the global batch"] = str(args.train_batch_size * args.gradient_accumulation_steps * args.world_size)
    identity[DATA] = f"{rows.count} rows, {hashlib.blake2b(b''.join(rows.digests), digest_size=8).hexdigest()}"
    identity[MODEL] = _model(trainer.model)
    for name, adapter in getattr(trainer.model, "peft_config", {}).items():
        for key in ("lora_alpha", "lora_dropout"):
            identity[f"{name}.{key}"] = str(getattr(adapter, key, None))
    return identity


def changes(before: dict[str, str], now: dict[str, str]) -> str:
    changed = [name for name in before if name in now and before[name] != now[name]]
    return "; ".join(
        f"{name} has changed" if name in (DATA, MODEL) else f"{name} was {before[name]}, is now {now[name]}"
        for name in changed
    )


def _model(model: Any) -> str:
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
