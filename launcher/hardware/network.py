"""How fast this machine can talk to other nodes, as its adapters report it."""

from pathlib import Path

import psutil

RDMA_ADAPTERS = Path("/sys/class/infiniband")
"""InfiniBand's and RoCE's. NCCL uses all of their ports at once."""


def network_gb_per_second(adapters: Path = RDMA_ADAPTERS) -> float | None:
    """Returns the sum over the active RDMA ports, or else the fastest interface's rate. None if neither is known."""
    gigabits = sum(map(_gigabits, adapters.glob("*/ports/*"))) or _fastest_interface()
    return round(gigabits / 8, 3) or None


def _gigabits(port: Path) -> float:
    """A port's state reads like `4: ACTIVE`, and its rate like `400 Gb/sec (4X NDR)`."""
    try:
        return float((port / "rate").read_text().split()[0]) if "ACTIVE" in (port / "state").read_text() else 0
    except (OSError, ValueError, IndexError):
        return 0


def _fastest_interface() -> float:
    try:
        return max((each.speed / 1000 for each in psutil.net_if_stats().values() if each.isup), default=0)
    except OSError:  # Some sandboxes do not answer.
        return 0
