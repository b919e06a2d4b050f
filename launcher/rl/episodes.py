"""An episode: one attempt of the model at a row's prompt, with what it earned."""

from dataclasses import dataclass

from ftlaunch.data.store import Row
from ftlaunch.generation.generator import Completion


@dataclass(frozen=True)
class Episode:
    row: Row
    """Has the prompt's tokens, its messages and the row's columns."""
    completion: Completion
    rewards: list[float | None]
    """One for each of the run's rewards; None where that one does not apply."""

    @property
    def tokens(self) -> int:
        """Counts the prompt's and the completion's."""
        return len(self.row.prompt_ids) + len(self.completion.tokens)
