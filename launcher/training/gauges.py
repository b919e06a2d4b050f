"""Reads the memory in use, and notices when it creeps up, in time to checkpoint and start a fresh worker."""

from collections import deque

import psutil
import torch

from ftlaunch.common.system import own_memory_limit
from ftlaunch.hardware.host import available_memory
from ftlaunch.planning.memory import GIB
from ftlaunch.training.context import Context

BLOCK = 3
HORIZON_STEPS = 10
SAFETY = 0.97


class GrowthWatch:
    """Fed once a step with the bytes held between steps, and the most that may be held there."""

    def __init__(self) -> None:
        self._used: deque[int] = deque(maxlen=3 * BLOCK)

    def will_hit(self, used: int, limit: int) -> bool:
        self._used.append(used)
        if len(self._used) < 3 * BLOCK:
            return False
        # A long batch or a warming cache raises memory for a while, or once. A leak keeps raising its floor.
        first, second, third = (min(list(self._used)[start : start + BLOCK]) for start in range(0, 3 * BLOCK, BLOCK))
        per_step = min(second - first, third - second) / BLOCK
        return per_step > 0 and used + per_step * HORIZON_STEPS >= SAFETY * limit


class Gauges:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._process = psutil.Process()
        self._host, self._device = GrowthWatch(), GrowthWatch()
        self.gib = 0.0

    def read(self) -> tuple[str, str] | None:
        """Takes a step's readings. Returns a cause and a message when a trend is about to hit its limit."""
        context, memory = self._context, self._process.memory_info()
        self.gib = memory.rss / GIB
        neighbours = context.job.local_processes
        limit = memory.rss + available_memory() // neighbours
        if allowed := context.config.hardware.host_memory_gib:
            limit = min(limit, int(allowed * GIB / neighbours))
        if own_limit := own_memory_limit():
            limit = min(limit, memory.rss + own_limit - memory.data)
        if self._host.will_hit(memory.rss, limit):
            return "host_out_of_memory", _creeping("host", memory.rss, limit)
        if context.device.type == "cuda":
            held, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            limit = torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]
        elif context.device.type == "mps":
            held = peak = torch.mps.driver_allocated_memory()
            limit = torch.mps.recommended_max_memory()
        else:
            return None
        self.gib = peak / GIB
        is_leaking = self._device.will_hit(held, limit - (peak - held))
        return ("out_of_memory", _creeping("device", peak, limit)) if is_leaking else None


def _creeping(where: str, used: int, limit: int) -> str:
    return (
        f"{where} memory keeps growing ({used / GIB:.1f} of {limit / GIB:.1f} GiB); saved, and starting a fresh worker"
    )
