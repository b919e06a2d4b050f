"""Has the Trainer write a checkpoint into the run's folder, and leaves the script's own saving as it is."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch


def allow_random_state() -> None:
    """A checkpoint holds numpy's random state, which torch loads only if told to. transformers 4.46 forgets."""
    if hasattr(torch.serialization, "add_safe_globals"):
        rebuild: Any = np.zeros(1).__reduce__()[0]
        torch.serialization.add_safe_globals([rebuild, np.ndarray, np.dtype, type(np.dtype(np.uint32))])


def save(trainer: Any, model: Any, folder: Path) -> Path:
    """Returns the checkpoint, once every rank has written its part. The supervisor seals it."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        stack.enter_context(patch.multiple(trainer.args, push_to_hub=False, save_only_model=False))
        stack.enter_context(patch.object(trainer, "_get_output_dir", lambda **_: str(folder)))
        stack.enter_context(patch.object(trainer, "create_model_card"))  # trl would write it to `output_dir`.
        trainer._save_checkpoint(model, None)
    trainer.accelerator.wait_for_everyone()
    return folder / f"checkpoint-{trainer.state.global_step}"
