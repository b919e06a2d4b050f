"""Has transformers' Trainer write a checkpoint into the run's folder, and leaves the script's own saving as it is."""

from __future__ import annotations

import copy
import inspect
import shutil
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.trainer_utils import IntervalStrategy

from .patching import nothing, override
from .shards import has_own_shards
from .training import OWN_FOLDER

BEST = f"{OWN_FOLDER}/best"
NOT_WEIGHTS = ("optimizer*", "rng_state*", "scheduler.pt", "training_args.bin")


def allow_random_state() -> None:
    """A checkpoint holds numpy's random state, which torch loads only if told to. transformers 4.46 forgets."""
    if hasattr(torch.serialization, "add_safe_globals"):
        rebuild: Any = np.zeros(1).__reduce__()[0]
        torch.serialization.add_safe_globals([rebuild, np.ndarray, np.dtype, type(np.dtype(np.uint32))])


def save(trainer: Any, folder: Path) -> Path:
    """Writes this rank's part, and returns the checkpoint's folder."""
    trainer.store_flos()
    # With a strategy for saving, the Trainer would take this checkpoint for the script's best one.
    settings = {"push_to_hub": False, "save_only_model": False, "save_strategy": IntervalStrategy.NO}
    settings["save_on_each_node"] = False  # The nodes share the run's folder.
    with ExitStack() as stack:
        override(stack, trainer.args, **settings)
        override(stack, trainer, state=copy.deepcopy(trainer.state))
        override(stack, trainer, _get_output_dir=lambda **_: str(folder))
        override(stack, trainer, create_model_card=nothing)  # trl's goes to `output_dir`.
        save_pretrained = getattr(trainer.model, "save_pretrained", nothing)
        if "save_original_format" in inspect.signature(save_pretrained).parameters:
            # Experts would be saved under other names than they have in memory, which a resume passes over.
            as_in_memory = partial(save_pretrained, save_original_format=False)
            override(stack, trainer.model, save_pretrained=as_in_memory)
        if has_own_shards(trainer):
            override(stack, trainer, save_model=nothing, _save_optimizer_and_scheduler=nothing)
        checkpoint = folder / f"checkpoint-{trainer.state.global_step}"
        checkpoint.mkdir(exist_ok=True)
        trainer._save_checkpoint(trainer.model_wrapped, None)
    return checkpoint


def keep_best(trainer: Any, checkpoint: Path) -> None:
    """Copies the weights of the script's best checkpoint. They may be rotated away, or lost with a disk."""
    best = trainer.state.best_model_checkpoint
    if best and Path(best).is_dir():
        shutil.copytree(best, checkpoint / BEST, ignore=shutil.ignore_patterns(*NOT_WEIGHTS))


def find_best(trainer: Any, checkpoint: Path, is_first: bool) -> None:
    """Points the resumed state at the script's best checkpoint, and puts that back if it is gone."""
    if not (checkpoint / BEST).is_dir():
        return
    saved = type(trainer.state).load_from_json(checkpoint / "trainer_state.json").best_model_checkpoint
    best = Path(trainer.args.output_dir) / Path(saved).name
    if is_first and not best.is_dir():
        staging = best.with_name(f".{best.name}")
        shutil.copytree(checkpoint / BEST, staging, dirs_exist_ok=True)
        staging.rename(best)
    trainer.state.best_model_checkpoint = str(best)
