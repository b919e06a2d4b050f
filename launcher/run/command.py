"""`command.json`: the record of a run that supervises someone's own command, in place of `run.json`."""

from dataclasses import dataclass, field

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class CommandRecord:
    format: int = FORMAT
    command: list[str]
    """Without its secrets."""
    working_directory: str
    can_resume: bool = False
    """The callback has attached to a Trainer."""
    total_steps: int | None = None
    identity: dict[str, str] = field(default_factory=dict)
    """The data, model and learning settings that the checkpoints belong to."""
    micro_batch_size: int = 0
    """What running out of memory has lowered it to; 0 leaves the script's own."""
