"""What `ftlaunch submit` needs of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import ClassVar

from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding


@dataclass(frozen=True, kw_only=True)
class Job:
    """What a scheduler is to start on every node."""

    settings: list[str]
    """The user's `KEY=VALUE` words."""
    config_flags: list[str]
    """The flags that name the user's YAML files."""
    pinned: list[str] = field(default_factory=list)
    """The `KEY=VALUE` words that `submit` has settled, such as the run folder."""
    command: list[str] = field(default_factory=list)
    """The user's own, under `ftlaunch run`."""
    save_seconds: float | None = 0
    """How long a checkpoint may take; None if that is not known."""

    @property
    def words(self) -> list[str]:
        """What follows `ftlaunch`."""
        own = [*self.settings, *self.config_flags, *self.pinned]
        return ["run", *own, "--", *self.command] if self.command else own


class Backend(ABC):
    """Turns a command line of ftlaunch into a job, and submits that. `command` is the user's own, if there is one."""

    job_file: ClassVar[str]
    """The name under which a run folder on this machine keeps the job, without its secrets."""

    def __init__(self, config: Config, command: Sequence[str] = ()) -> None:
        self.config = config
        self.command = command

    @property
    def own_run_folder(self) -> PurePath | None:
        """Where the job has its run folder, unless it sees this machine's files."""
        return None

    def unseen_inputs(self) -> list[str]:
        """Returns the models and data that only the job can check."""
        return []

    @property
    @abstractmethod
    def nodes(self) -> int:
        """How many the job asks for."""

    @property
    @abstractmethod
    def gpus_per_node(self) -> int:
        """How many the job asks for; 0 for none."""

    @property
    @abstractmethod
    def has_own_environment(self) -> bool:
        """Whether the job may have programs that this machine lacks."""

    @classmethod
    @abstractmethod
    def require_client(cls) -> None:
        """Refuses if this machine cannot submit jobs."""

    @abstractmethod
    def check(self) -> list[Finding]:
        """Returns what is wrong or doubtful in the scheduler's settings."""

    @abstractmethod
    def check_stopping(self, save_seconds: float) -> list[Finding]:
        """Warns if a job that is told to stop would have less time than a checkpoint may take."""

    @abstractmethod
    def render(self, job: Job) -> str:
        """Returns the text that the scheduler takes."""

    def render_for_reading(self, job: Job) -> str:
        """Returns that text without secrets, where it may have any."""
        return self.render(job)

    @abstractmethod
    def submit(self, text: str, file: Path | None) -> str:
        """Submits the text of a job, and returns what to tell the user. `file` holds it, unless it has secrets."""
