"""`timed.py FILE PROGRAM ...` runs a script or a module, and notes when training begins and when each step ends.

It knows only torch, so every peer is timed alike. `FILE` gets those times, and the GPU's peak memory.
"""

import json
import runpy
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_post_hook


def note_times_in(file: Path) -> None:
    times = []

    def note(*_: Any) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.time())
        file.write_text(json.dumps({"times": times, "gpu_bytes": torch.cuda.max_memory_allocated()}))

    def note_beginning(module: torch.nn.Module, _inputs: Any) -> None:
        if module.training and torch.is_grad_enabled():
            first_pass.remove()
            note()

    first_pass = register_module_forward_pre_hook(note_beginning)
    register_optimizer_step_post_hook(note)


if __name__ == "__main__":
    note_times_in(Path(sys.argv[1]))
    del sys.argv[:2]
    (runpy.run_path if sys.argv[0].endswith(".py") else runpy.run_module)(sys.argv[0], run_name="__main__")
