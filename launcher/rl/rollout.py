"""Samples episodes and scores them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ftlaunch.data.store import Row
from ftlaunch.generation.generator import Generator, Request
from ftlaunch.generation.sampling import Sampling
from ftlaunch.generation.text import to_text
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.rewards.calls import Reward
from ftlaunch.rl.episodes import Episode


@dataclass(frozen=True)
class Rollout:
    """Turns rows into episodes."""

    generator: Generator
    rewards: Sequence[Reward]
    tokenizer: Any
    vocabulary: Vocabulary

    def run(self, rows: Sequence[Row], seeds: Sequence[int], sampling: Sampling, trainer_state: Any) -> list[Episode]:
        """Returns one episode for each row and its seed. Rewards are shown `trainer_state`, as under trl."""
        requests = [Request(row.prompt_ids, seed) for row, seed in zip(rows, seeds, strict=True)]
        completions = self.generator.generate(requests, sampling)
        ids = [completion.tokens for completion in completions]
        texts = [to_text(self.tokenizer, self.vocabulary, each) for each in ids]
        by_reward = [reward(rows, texts, ids, trainer_state=trainer_state) for reward in self.rewards]
        return [
            Episode(row, completion, [scores[place] for scores in by_reward])
            for place, (row, completion) in enumerate(zip(rows, completions, strict=True))
        ]
