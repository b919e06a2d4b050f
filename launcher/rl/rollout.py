"""Turns rows into scored episodes, for training and for `eval`."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ftlaunch.config.schema import Config
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.lengths import LengthLimit
from ftlaunch.data.store import Examples
from ftlaunch.findings import refuse
from ftlaunch.generation.generator import Sampling, Session
from ftlaunch.generation.text import to_text
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary
from ftlaunch.processes.hosts import Hosts
from ftlaunch.rl.dialogue import Dialogue
from ftlaunch.rl.episodes import Episode, Problem
from ftlaunch.rl.patience import Onlooker
from ftlaunch.rl.playing import Player
from ftlaunch.rl.scoring import Rewards, is_function, reward_names


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What a roll-out needs to know of its run."""

    config: Config
    tokenizer: Any
    vocabulary: Vocabulary
    shape: ModelShape
    takes_messages: Mapping[str, bool]
    working_directory: str
    scratch: Path | None = None
    """Where the hosts keep their files."""
    environment: Mapping[str, str] | None = None
    """Variables for the hosts."""


@dataclass(frozen=True)
class Result:
    episodes: list[Episode]
    metrics: dict[str, list[float]]
    """What the rewards gave `log_metric`."""
    retries: int
    """Of episodes and of calls of rewards."""


class Rollout:
    """Starts the processes of the user's tools and rewards. `load_rewards` comes before `run`, and `close` last."""

    def __init__(self, stage: Stage, onlooker: Onlooker) -> None:
        config = self._config = stage.config
        settings = config.grpo
        references = [*filter(is_function, settings.rewards), *settings.tools, *filter(None, [settings.environment])]
        self._hosts = None
        if references:
            self._hosts = Hosts(references, stage.working_directory, stage.scratch, dict(stage.environment or {}))
        self._troubles: set[str] = set()
        onlooker = replace(onlooker, on_trouble=partial(self._say_once, onlooker))
        end_ids = stage.vocabulary.end_ids
        self.dialogue = Dialogue(Encoder(config, stage.tokenizer, end_ids, LengthLimit(), False), end_ids)
        self.rewards = Rewards(config, stage.tokenizer.decode, stage.takes_messages, self._hosts, onlooker)
        decode = partial(to_text, stage.tokenizer, stage.vocabulary)
        try:
            self.player = Player(config, self.dialogue, decode, stage.shape.max_positions, self._hosts, onlooker)
        except BaseException:
            self.close()
            raise

    def load_rewards(self) -> None:
        for spec in self._config.grpo.rewards:
            self.rewards.load(spec)
        self.player.copies_environments = self.rewards.wants_environments
        if not self.weights:
            fix = "give it a method `get_reward`, or set grpo.rewards"
            raise refuse("config", "the environment gives no reward, and there is no other", fix)

    @property
    def weights(self) -> dict[str, float]:
        """Each reward's weight, by its name. That of an environment's own is 1."""
        settings = self._config.grpo
        weights = settings.reward_weights or [1.0] * len(settings.rewards)
        own = {outfit.reward_name: 1.0 for outfit in self.player.outfits.values() if outfit.reward_name}
        return dict(zip(reward_names(settings.rewards), weights, strict=True)) | own

    @property
    def code_checksums(self) -> dict[str, str]:
        return self.rewards.code_checksums | self.player.code_checksums

    def run(
        self, session: AbstractContextManager[Session], problems: Sequence[Problem], sampling: Sampling, state: Any
    ) -> Result:
        """Plays in a session, closes that, and scores. Rewards get a copy of `state` as `trainer_state`."""
        self._troubles.clear()
        before = self.player.retries + self.rewards.retries
        with session as opened:
            played = self.player.play(opened, problems, sampling)
        metrics = self.rewards.score(played, plain_state(state), problems[0].seed) if problems else {}
        retries = self.player.retries + self.rewards.retries - before
        return Result([each.episode for each in played], metrics, retries)

    def total(self, episode: Episode) -> float:
        return sum(weight * (episode.rewards.get(name) or 0) for name, weight in self.weights.items())

    def close(self) -> None:
        if self._hosts:
            self._hosts.close()

    def _say_once(self, onlooker: Onlooker, message: str) -> None:
        """Passes on the first trouble of each function in a roll-out. An outage fails many episodes alike."""
        culprit = " ".join(message.split()[:3])
        if culprit not in self._troubles:
            self._troubles.add(culprit)
            onlooker.on_trouble(message)


def plain_state(state: Any) -> SimpleNamespace:
    """Returns the fields of transformers' `TrainerState`, in a form that a host can read without importing that."""
    return SimpleNamespace(**vars(state))


def held_out_problem(examples: Examples, row: int) -> Problem:
    """Returns a row as every evaluation poses it, with the same draws in its environment each time."""
    return Problem(examples.row(row), examples.origin(row), seed=row, group_seed=row)
