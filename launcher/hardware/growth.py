"""Notices memory that creeps up, in time to checkpoint and start a fresh process."""

from collections import deque

from ftlaunch.config.schema import Config
from ftlaunch.hardware.host import available_memory, gib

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


def host_limit(config: Config, used: int, neighbours: int) -> int:
    """The most that a process may hold, which now holds `used` and is one of `neighbours` on its node."""
    limit = used + available_memory() // neighbours
    allowed = config.hardware.host_memory_gib
    return min(limit, int(allowed * 2**30 / neighbours)) if allowed else limit


def creeping(where: str, used: int, limit: int) -> str:
    return f"{where} memory keeps growing ({gib(used):.1f} of {gib(limit):.1f} GiB); saved, and starting a fresh worker"
