"""The process in which a script's trainer runs, as its supervisor sees it from outside."""

from contextlib import suppress

import psutil

from ftlaunch.config.schema import Config
from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.hardware.growth import GrowthWatch, creeping, host_limit


class TrainerProcess:
    def __init__(self, pid: int, config: Config) -> None:
        self.pid = pid
        self._config = config
        self._host = GrowthWatch()
        self._device = GrowthWatch()
        self._process: psutil.Process | None = None
        """None where the number is one of another node or of a container."""
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            if psutil.Process() in (process, *process.parents()):
                self._process = process

    def is_gone(self) -> bool:
        if not self._process:
            return False
        try:
            return not self._process.is_running() or self._process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    def watch_memory(self, on_device: dict[str, int]) -> tuple[int, Diagnosis | None]:
        """Takes a step's figures. Returns the bytes in use, and the growth that is about to hit a limit, if any."""
        used = 0
        growth = None
        with suppress(psutil.Error):
            used = self._process.memory_info().rss if self._process else 0
        limit = host_limit(self._config, used, neighbours=1)
        if self._host.will_hit(used, limit):
            growth = Diagnosis("host_out_of_memory", creeping("host", used, limit))
        if on_device:
            used = on_device["peak"]
            if self._device.will_hit(on_device["held"], on_device["limit"] - (used - on_device["held"])):
                growth = Diagnosis("out_of_memory", creeping("device", used, on_device["limit"]))
        return used, growth
