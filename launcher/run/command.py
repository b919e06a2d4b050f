"""`command.json`: the record of a run that supervises someone's own command, in place of `run.json`."""

from dataclasses import dataclass, field

FORMAT = 2
COMMAND_RECIPE = "command"
"""Stands in for the recipe where a config names a command's run folder or mirror."""


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """One call of a trainer's `train` or `fit`, in any process of the command."""

    identity: dict[str, str]
    """The data, model and learning settings that its checkpoints belong to."""
    output_dir: str = ""
    total_steps: int | None = None
    micro_batch_size: int = 0
    """What running out of memory has lowered it to; 0 leaves the script's own."""
    ended_with: str = ""
    """A digest of the weights that its callbacks set at its end."""


@dataclass(frozen=True, kw_only=True)
class CommandRecord:
    format: int = FORMAT
    command: list[str]
    """Without its secrets."""
    working_directory: str
    total_steps: int | None = None
    """Of all trainings that have begun, or as the command has printed it."""
    trainings: list[TrainingRecord] = field(default_factory=list)
    """In the order in which they first began. They are numbered from 1."""
    files: dict[str, str] = field(default_factory=dict)
    """Checksums of the files that the command names, and of the user's own modules that it has imported."""

    @property
    def can_resume(self) -> bool:
        return bool(self.trainings)
