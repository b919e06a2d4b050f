"""The one interface through which tokens are generated, and the generator that runs a model in this process."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from ftlaunch.data.store import images_of
from ftlaunch.findings import refuse
from ftlaunch.generation.proofs import Proofs
from ftlaunch.generation.sampling import Sampler, Sampling
from ftlaunch.generation.sequences import Prompts, Recomputed, Sequences, Unpadded
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary

TOKENS_WITH_IMAGES = 1024
"""In one batch. Each stands for many patches in the vision tower."""


@dataclass(frozen=True)
class Request:
    """A prompt's tokens, and the seed of its answer's random draws."""

    prompt: list[int]
    seed: int = 0


@dataclass
class Completion:
    """The answer to a request."""

    tokens: list[int] = field(default_factory=list)
    """Up to and with the end token."""
    has_ended: bool = False
    """False if it was cut off, by `max_new_tokens` or by the model's positions."""
    log_probs: list[float] | None = None
    """Of each token, from a generator that computes otherwise than the model that is trained."""


class Generator(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        """Returns a completion for each request, in their order."""


class BuiltInGenerator:
    """Generates with a loaded model. A prompt that several requests share is computed once.

    `batch_size` is the most sequences that grow together, and `device` is where the model takes its input.
    """

    def __init__(
        self,
        model: Any,
        shape: ModelShape,
        vocabulary: Vocabulary,
        batch_size: int = 16,
        device: torch.device | None = None,
    ) -> None:
        self.model = model
        self.shape = shape
        self.batch_size = batch_size
        self._vocabulary = vocabulary
        self._device = device or model.get_input_embeddings().weight.device
        self._proofs = Proofs(model, shape, self._device)

    def generate(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        on_token: Callable[[int], object] = lambda _token: None,
        on_finished: Callable[[int], object] = lambda _count: None,
    ) -> list[Completion]:
        """Returns a completion for each request, in their order.

        `on_token` gets each token as it is chosen, and `on_finished` the number of requests that a batch has answered.
        """
        prompts = [request.prompt for request in requests]
        completions: dict[int, Completion] = {}
        with self.running():
            for batch in self.batches(prompts, TOKENS_WITH_IMAGES if any(map(images_of, prompts)) else math.inf):
                kind = self._proofs.fastest([prompts[place] for place in batch], sampling.max_new_tokens)
                for places in _by_prompt(prompts, batch) if kind is Unpadded else [batch]:
                    answered = self._complete(kind, [requests[place] for place in places], sampling, on_token)
                    completions |= zip(places, answered, strict=True)
                on_finished(len(batch))
        return [completions[place] for place in range(len(requests))]

    def batches(self, prompts: Prompts, most_tokens: float = math.inf) -> Iterator[list[int]]:
        """Yields the places of prompts of like length, the longest first."""
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        start = 0
        while start < len(order):
            size = max(1, int(min(self.batch_size, most_tokens / len(prompts[order[start]]))))
            yield order[start : start + size]
            start += size

    def start(self, prompts: Prompts, new_tokens: int) -> Sequences:
        """Reads the prompts, for a search that chooses its own tokens. Use it inside `running`."""
        kind = self._proofs.fastest(prompts, new_tokens)
        if kind is Unpadded and len(prompts) > 1:
            kind = Recomputed
        return kind(self.model, prompts, self._device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns off gradients and dropout. Gradient checkpointing, too, which would turn off the cache."""
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)

    def _complete(
        self, kind: type[Sequences], requests: list[Request], sampling: Sampling, on_token: Callable[[int], object]
    ) -> list[Completion]:
        """Grows one batch until all have ended. Finished sequences leave it."""
        prompts = [request.prompt for request in requests]
        rooms = [self._room(prompt, sampling) for prompt in prompts]
        groups = _by_prompt(prompts, range(len(prompts)))
        sequences = kind(self.model, [prompts[group[0]] for group in groups], self._device)
        group_of = {place: number for number, group in enumerate(groups) for place in group}
        seeds = [request.seed for request in requests]
        sampler = Sampler(sampling, prompts, seeds, self._vocabulary.suppressed_ids, self._device)

        completions = [Completion() for _ in requests]
        active = list(range(len(requests)))
        parents = [group_of[place] for place in active]
        logits = sequences.logits[parents]
        while True:
            tokens = sampler.choose(logits)
            going = []
            for row, (place, token) in enumerate(zip(active, tokens, strict=True)):
                completion = completions[place]
                completion.tokens.append(token)
                completion.has_ended = token in self._vocabulary.end_ids
                on_token(token)
                if not completion.has_ended and len(completion.tokens) < rooms[place]:
                    going.append(row)
            if not going:
                return completions
            sampler.keep(going)
            sequences.extend([parents[row] for row in going], [tokens[row] for row in going])
            active = [active[row] for row in going]
            parents = list(range(len(active)))
            logits = sequences.logits

    def _room(self, prompt: list[int], sampling: Sampling) -> int:
        """Returns how many tokens may follow this prompt."""
        positions = self.shape.max_positions
        if not positions:
            return sampling.max_new_tokens
        if self.shape.encoder_decoder:
            return min(sampling.max_new_tokens, positions - 1)
        if len(prompt) >= positions:
            message = f"the prompt has {len(prompt)} tokens, and the model takes {positions}"
            raise refuse("index_out_of_range", message, "shorten it")
        return min(sampling.max_new_tokens, positions - len(prompt))


def _by_prompt(prompts: Prompts, places: Sequence[int]) -> list[list[int]]:
    """Groups the places that have the same prompt. The tokens of images do not tell them apart, so those stay alone."""
    groups: dict[object, list[int]] = {}
    for place in places:
        key = place if images_of(prompts[place]) else tuple(prompts[place])
        groups.setdefault(key, []).append(place)
    return list(groups.values())
