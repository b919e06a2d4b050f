"""The one interface through which tokens are generated, whichever engine computes them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from ftlaunch.findings import Refusal, refuse
from ftlaunch.model.shape import ModelShape


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. A model's own generation settings are never used."""

    max_new_tokens: int
    temperature: float = 0.0
    """0 always takes the likeliest token."""
    top_p: float = 1.0
    top_k: int = 0
    min_p: float | None = None
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    """Is taken from a token's logit for each time that the answer has it already."""
    presence_penalty: float = 0.0
    """Is taken from a token's logit if the answer has it already."""
    logit_bias: dict[int, float] = field(default_factory=dict)
    """Is added to these tokens' logits."""
    grammar: str | None = None
    """Allows only the tokens that keep to it. `grammars.py` makes one."""
    top_log_probs: int = 0
    """How many of the likeliest tokens to report at each position, up to 20."""
    log_prob_temperature: float = 1.0
    """The temperature at which log-probabilities are reported."""


@dataclass(frozen=True)
class Request:
    """A prompt's tokens, and the seed of its answer's random draws."""

    prompt: list[int]
    seed: int = 0


@dataclass
class Completion:
    """The tokens that follow a prompt."""

    tokens: list[int] = field(default_factory=list)
    """Up to and with the end token."""
    has_ended: bool = False
    """False if it was cut off, by `max_new_tokens` or by the model's positions."""
    log_probs: list[float] = field(default_factory=list)
    """Of each token under the model, before any penalty, cut or grammar."""
    top_log_probs: list[dict[int, float]] = field(default_factory=list)
    """For each position, those of the likeliest tokens, if they were asked for."""


@dataclass(eq=False)
class Answer:
    """A request that a session has taken on. Its completion grows until it is finished."""

    request: Request
    sampling: Sampling
    room: int
    """The most tokens that it may get."""
    completion: Completion = field(default_factory=Completion)
    is_finished: bool = False
    """Its owner may set this, to give up on it."""
    failure: Refusal | None = None
    """Why it has finished early, if that concerns no other answer."""


class Session(Protocol):
    """Generates with one set of weights. Requests may come at any time, and join those that are under way."""

    def submit(self, request: Request, sampling: Sampling) -> Answer:
        """Queues a request."""

    def step(self) -> list[Answer]:
        """Works for a moment, and returns the answers that have grown."""


class Generator(ABC):
    """An engine. `session` is all that it must define."""

    @abstractmethod
    def session(self) -> AbstractContextManager[Session]:
        """Opens a session. The weights must not change until it is closed."""

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        on_token: Callable[[int], object] = lambda _token: None,
        on_finished: Callable[[int], object] = lambda _count: None,
    ) -> list[Completion]:
        """Returns a completion for each request, in their order.

        `on_token` gets each new token, and `on_finished` the number of requests that have just been answered.
        """
        with self.session() as session:
            return generate_in(session, requests, sampling, on_token, on_finished)


def generate_in(
    session: Session,
    requests: Sequence[Request],
    sampling: Sampling,
    on_token: Callable[[int], object] = lambda _token: None,
    on_finished: Callable[[int], object] = lambda _count: None,
) -> list[Completion]:
    """Does what `Generator.generate` does, in a session that is open."""
    # Prompts of like length are read together, and the longest shows first whether memory suffices.
    order = sorted(range(len(requests)), key=lambda place: -len(requests[place].prompt))
    answers = {place: session.submit(requests[place], sampling) for place in order}
    reported = dict.fromkeys(answers.values(), 0)
    while reported:
        for answer in session.step():
            for token in answer.completion.tokens[reported[answer] :]:
                on_token(token)
            reported[answer] = len(answer.completion.tokens)
            if answer.failure:
                raise answer.failure
            if answer.is_finished:
                del reported[answer]
                on_finished(1)
    return [answers[place].completion for place in range(len(requests))]


def room_after(prompt: list[int], sampling: Sampling, shape: ModelShape) -> int:
    """Returns how many tokens may follow this prompt."""
    positions = shape.max_positions
    if not positions:
        return sampling.max_new_tokens
    if shape.encoder_decoder:
        return min(sampling.max_new_tokens, positions - 1)
    if len(prompt) >= positions:
        message = f"the prompt has {len(prompt)} tokens, and the model takes {positions}"
        raise refuse("index_out_of_range", message, "shorten it")
    return min(sampling.max_new_tokens, positions - len(prompt))
