"""The state of every random generator that a step may draw from."""

import random
from collections.abc import Callable

import numpy as np
import torch

from ftlaunch.training.context import Context


def random_state(context: Context) -> Callable[[], None]:
    """Returns a function that puts the generators back to where they are now."""
    devices = [] if context.device.type == "cpu" else [context.device]
    if context.plan.strategy == "device_map":
        devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    module = torch.get_device_module(context.device)
    python = random.getstate()
    numpy = np.random.get_state()
    host = torch.get_rng_state()
    on_devices = {device: module.get_rng_state(device) for device in devices}

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        for device, state in on_devices.items():
            module.set_rng_state(state, device)

    return restore
