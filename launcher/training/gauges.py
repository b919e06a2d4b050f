"""Reads a worker's memory after each step."""

import psutil
import torch

from ftlaunch.common.system import own_memory_limit
from ftlaunch.hardware.growth import GrowthWatch, creeping, host_limit
from ftlaunch.planning.memory import GIB
from ftlaunch.training.context import Context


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
        limit = host_limit(context.config, memory.rss, context.job.local_processes)
        if own_limit := own_memory_limit():
            limit = min(limit, memory.rss + own_limit - memory.data)
        if self._host.will_hit(memory.rss, limit):
            return "host_out_of_memory", creeping("host", memory.rss, limit)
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
        return ("out_of_memory", creeping("device", peak, limit)) if is_leaking else None
