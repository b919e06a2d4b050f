"""The gauntlet puts this on every tool's PYTHONPATH. It knows only torch, so all tools get the very same faults.

It notes each optimizer step in `$GAUNTLET/steps`. When `$GAUNTLET/fault` appears, the next backward pass suffers it.
"""

import os
import time
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

FOLDER = Path(os.environ["GAUNTLET"])
PACE_SECONDS = 0.2
SLOW_SECONDS = 2.0
FACTORS = {"NaN": float("nan"), "wrong gradient": -100.0}
_backward: Any = torch.Tensor.backward


def note_step(*_: Any) -> None:
    with (FOLDER / "steps").open("a") as file:
        file.write(f"{os.getpid()}\n")
    time.sleep(SLOW_SECONDS if (FOLDER / "slow").exists() else PACE_SECONDS)


def backward(loss: torch.Tensor, *arguments: Any, **options: Any) -> None:
    if (FOLDER / "fault").exists():
        fault = (FOLDER / "fault").read_text()
        (FOLDER / "fault").unlink()
        if fault not in FACTORS:
            raise (torch.OutOfMemoryError if "out of memory" in fault else RuntimeError)(fault)
        loss = loss * FACTORS[fault]
    _backward(loss, *arguments, **options)


register_optimizer_step_post_hook(note_step)
torch.Tensor.backward = backward  # type: ignore[method-assign, assignment]
