"""An episode: one attempt of the model at a row's prompt, in one turn or several, with what it earned."""

from dataclasses import dataclass, field
from typing import Any

from ftlaunch.data.store import Row
from ftlaunch.generation.generator import Completion

Message = dict[str, Any]


@dataclass(frozen=True)
class Problem:
    """What an episode begins with."""

    row: Row
    origin: str
    """Where the row is in the user's file."""
    seed: int = 0
    group_seed: int = 0
    """The same for all episodes that are compared with each other."""


@dataclass
class Episode:
    origin: str
    prompt: list[Message]
    prompt_ids: list[int]
    messages: list[Message] = field(default_factory=list)
    """The model's turns, and the tools' results between them."""
    tokens: list[int] = field(default_factory=list)
    """Of those messages. The model's own are as it sampled them."""
    is_sampled: list[bool] = field(default_factory=list)
    """For each token, whether the model wrote it. Only those are learned."""
    log_probs: list[float] = field(default_factory=list)
    """For each token, the sampler's; 0 for a tool's."""
    trainer_log_probs: list[float] = field(default_factory=list)
    """The trainer's, with the weights that sampled. They are kept where several steps learn from the episode."""
    turns: int = 0
    has_ended: bool = False
    """Its last turn ends with an end token."""
    is_cut_off: bool = False
    """It ran out of tokens or turns."""
    text: str = ""
    """Its last turn."""
    rewards: dict[str, float | None] = field(default_factory=dict)
    """By name; None where one does not apply."""
    extras: dict[str, Any] = field(default_factory=dict)
    """What the rewards gave `log_extra` for it."""

    def add_turn(self, completion: Completion, message: Message, text: str) -> None:
        self.messages.append(message)
        self.tokens += completion.tokens
        self.is_sampled += [True] * len(completion.tokens)
        self.log_probs += completion.log_probs
        self.turns += 1
        self.has_ended = completion.has_ended
        self.is_cut_off = not completion.has_ended
        self.text = text

    def add_results(self, results: list[Message], tokens: list[int]) -> None:
        self.messages += results
        self.tokens += tokens
        self.is_sampled += [False] * len(tokens)
        self.log_probs += [0.0] * len(tokens)
