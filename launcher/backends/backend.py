"""What `ftlaunch submit` needs of a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar

from ftlaunch.config.schema import Config
from ftlaunch.findings import Finding


class Backend(ABC):
    """Turns a command line of ftlaunch into a job, and submits that."""

    job_file: ClassVar[str]
    """The name under which the run folder keeps the job, without its secrets."""

    def __init__(self, config: Config) -> None:
        self.config = config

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
        """Returns the errors in the scheduler's settings."""

    @abstractmethod
    def check_stopping(self, save_seconds: float) -> list[Finding]:
        """Warns if a job that is told to stop would have less time than a checkpoint may take."""

    @abstractmethod
    def render(self, words: Sequence[str], save_seconds: float) -> str:
        """Returns the text of a job that runs `ftlaunch WORDS` on every node."""

    @abstractmethod
    def submit(self, job: str, file: Path | None) -> str:
        """Submits the text of a job, and returns what to tell the user. `file` holds it, unless it has secrets."""
