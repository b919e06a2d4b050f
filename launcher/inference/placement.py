"""Which devices a trained model is loaded onto."""

import os
from typing import Any

import torch

from ftlaunch.compute.cuda_attention import use_lean_attention
from ftlaunch.config.schema import Config
from ftlaunch.findings import refuse
from ftlaunch.hardware import probes
from ftlaunch.hardware.checks import PEER_FIX
from ftlaunch.hardware.nvml import read_driver
from ftlaunch.hardware.reading import LEAST_FREE_GIB, cards_of_cuda
from ftlaunch.planning.memory import GIB

WORKING_ROOM = 1.25
"""What a model needs while it answers, as a multiple of its weights."""


def best_device(config: Config) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator if accelerator and config.hardware.device != "cpu" else torch.device("cpu")


def use_threads(config: Config) -> None:
    """Applies `hardware.threads`, where that is a number."""
    if config.hardware.threads != "auto":
        torch.set_num_threads(config.hardware.threads)


def device_map_on_cuda(weight_bytes: float) -> Any:
    """The freest GPU if the model fits there; otherwise all that have room, once copies between them are proven."""
    use_lean_attention()
    cards = cards_of_cuda(read_driver().cards, os.environ.get("CUDA_VISIBLE_DEVICES"))
    free = {index: card.gpu.free_gib for index, card in enumerate(cards)}
    freest = max(free, key=lambda index: round(free[index]))
    torch.cuda.set_device(freest)
    if WORKING_ROOM * weight_bytes / GIB + LEAST_FREE_GIB <= free[freest]:
        return {"": freest}
    try:
        probes.copies([f"cuda:{index}" for index, gib in free.items() if gib >= LEAST_FREE_GIB])
    except probes.WrongResultError as problem:
        fix = f"{PEER_FIX}; until then, choose one GPU with CUDA_VISIBLE_DEVICES"
        raise refuse("communication", f"the model needs several GPUs, and {problem}", fix) from None
    return "auto"
