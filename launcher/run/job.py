"""What a supervisor tells a worker."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ftlaunch.config.schema import Config
from ftlaunch.planning.plan import Plan
from ftlaunch.run.folder import RunFolder

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
"""How torch's launchers tell a process its place among the others."""
ExitReason = Literal["finished", "stopped", "refresh"]
"""How a worker ends in order. With `refresh` it has saved, and wants to be replaced."""


@dataclass(kw_only=True)
class Job:
    run: RunFolder
    config: Config
    plan: Plan
    from_step: int
    weights: str
    """The folder on this node that the starting weights are loaded from."""
    scratch: Path
    """A folder on this node for this attempt's heartbeats and requests."""
    rank: int = 0
    local_rank: int = 0
    local_processes: int = 1
    address: str = "127.0.0.1"
    port: int = 0
    is_trial: bool = False
    """Time a few steps, and stop."""

    def __post_init__(self) -> None:
        self.heartbeat_file = self.scratch / f"beat-{self.rank}"
        self.stop_file = self.scratch / "stop"
        self.stacks_file = self.scratch / "stacks"
        self.go_file = self.scratch / "go"
        """Appears once the `attempt` event is written, which must come before the attempt's own events."""
