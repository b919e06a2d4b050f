"""Reads a worker's memory after each step, and asks for fresh workers before a leak fills it."""

import psutil
import torch

from ftlaunch.common.system import own_memory_limit
from ftlaunch.hardware.growth import GrowthWatch, creeping, host_limit
from ftlaunch.planning.memory import GIB
from ftlaunch.training.hooks import Refresh, Runner, StepHook
from ftlaunch.training.recipe import StepResult


class MemoryWatch(StepHook):
    """Adds `memory_gib` to each step's event: the peak on the GPU, or else what the process holds."""

    def __init__(self, runner: Runner) -> None:
        super().__init__(runner)
        self._process = psutil.Process()
        self._host_growth = GrowthWatch()
        self._device_growth = GrowthWatch()
        self._refresh: Refresh | None = None

    def step_figures(self) -> dict[str, float]:
        used = self._read_host()
        if self.context.device.type != "cpu":
            used = self._read_device()
        return {"memory_gib": round(used / GIB, 3)}

    def after_step(self, step: int, result: StepResult) -> Refresh | None:
        return self._refresh

    def _read_host(self) -> int:
        """Returns the bytes that this process holds, and notes whether their trend will hit the limit."""
        memory = self._process.memory_info()
        limit = host_limit(self.context.config, memory.rss, self.context.job.local_processes)
        own_limit = own_memory_limit()
        if own_limit:
            limit = min(limit, memory.rss + own_limit - memory.data)
        if self._host_growth.will_hit(memory.rss, limit):
            self._refresh = Refresh("host_out_of_memory", creeping("host", memory.rss, limit))
        return memory.rss

    def _read_device(self) -> int:
        """Returns the step's peak in bytes, and notes whether what stays between steps will leave it no room."""
        if self.context.device.type == "cuda":
            held = torch.cuda.memory_allocated()
            peak = torch.cuda.max_memory_allocated()
            torch.cuda.reset_peak_memory_stats()
            limit = torch.cuda.memory_reserved() + torch.cuda.mem_get_info()[0]
        else:
            held = peak = torch.mps.driver_allocated_memory()
            limit = torch.mps.recommended_max_memory()
        if self._device_growth.will_hit(held, limit - (peak - held)):
            self._refresh = Refresh("out_of_memory", creeping("device", peak, limit))
        return peak
