"""What a supervisor tells a worker."""

from dataclasses import dataclass
from pathlib import Path

from ftlaunch.config.schema import Config
from ftlaunch.planning.plan import Plan


@dataclass(frozen=True, kw_only=True)
class Job:
    run: str
    config: Config
    plan: Plan
    from_step: int
    weights: str
    """The folder on this node that the starting weights are loaded from."""
    scratch: str
    """A folder on this node for this attempt's heartbeats and requests."""
    rank: int = 0
    local_rank: int = 0
    local_processes: int = 1
    address: str = "127.0.0.1"
    port: int = 0

    @property
    def heartbeat_file(self) -> Path:
        return Path(self.scratch) / f"beat-{self.rank}"

    @property
    def stop_file(self) -> Path:
        return Path(self.scratch) / "stop"

    @property
    def stacks_file(self) -> Path:
        return Path(self.scratch) / "stacks"

    @property
    def go_file(self) -> Path:
        """Appears once the `attempt` event is written, which must come before the attempt's own events."""
        return Path(self.scratch) / "go"
