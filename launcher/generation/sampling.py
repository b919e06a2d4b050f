"""Chooses each sequence's next token from its logits."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from ftlaunch.failures.causes import NonFiniteError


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


class Sampler:
    """Draws tokens for a batch of sequences.

    Each sequence has a seed of its own, so its tokens depend neither on its neighbours nor on the number of processes.
    """

    def __init__(
        self,
        sampling: Sampling,
        prompts: Sequence[Sequence[int]],
        seeds: Sequence[int],
        suppressed_ids: list[int],
        device: torch.device,
    ) -> None:
        self._sampling = sampling
        self._processors = _processors(sampling, suppressed_ids, device)
        # RandomState's stream is frozen across numpy versions, so a run keeps its samples through an upgrade.
        self._streams = [np.random.RandomState(seed) for seed in seeds]
        self._prompt_length = max(map(len, prompts))
        # Padding with a prompt's own first token adds nothing that a repetition penalty would see.
        padded = [[prompt[0]] * (self._prompt_length - len(prompt)) + list(prompt) for prompt in prompts]
        self._tokens = torch.tensor(padded, device=device)

    def choose(self, logits: Tensor) -> list[int]:
        """Returns one token for each row of `logits`, which is (sequences, vocabulary)."""
        if not logits.amax(1).isfinite().all():
            raise NonFiniteError("the sampling probabilities are NaN or infinite")
        logits = self._processors(self._tokens, self._penalized(logits))
        chosen = self._draw(logits) if self._sampling.temperature else logits.argmax(1)
        self._tokens = torch.cat([self._tokens, chosen[:, None]], 1)
        tokens: list[int] = chosen.tolist()
        return tokens

    def keep(self, rows: list[int]) -> None:
        """Goes on with only these of the sequences."""
        if len(rows) < len(self._streams):
            self._streams = [self._streams[row] for row in rows]
            self._tokens = self._tokens[rows]

    def _penalized(self, logits: Tensor) -> Tensor:
        """Applies OpenAI's penalties and bias."""
        sampling = self._sampling
        if sampling.frequency_penalty or sampling.presence_penalty:
            answers = self._tokens[:, self._prompt_length :]
            counts = torch.zeros_like(logits).scatter_add_(1, answers, torch.ones_like(answers, dtype=logits.dtype))
            logits = logits - sampling.frequency_penalty * counts - sampling.presence_penalty * counts.sign()
        if sampling.logit_bias:
            bias = torch.zeros_like(logits[0])
            bias[list(sampling.logit_bias)] = logits.new_tensor(list(sampling.logit_bias.values()))
            logits = logits + bias
        return logits

    def _draw(self, logits: Tensor) -> Tensor:
        cumulative = logits.softmax(1).cumsum(1)
        draws = cumulative.new_tensor([[stream.random_sample()] for stream in self._streams])
        # Just under the total, so that rounding can never pick a token past the last possible one.
        targets = draws.clamp(max=1 - 1e-6) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, targets, right=True).squeeze(1)


def _processors(sampling: Sampling, suppressed_ids: list[int], device: torch.device) -> LogitsProcessorList:
    processors = LogitsProcessorList()
    if suppressed_ids:
        processors.append(SuppressTokensLogitsProcessor(suppressed_ids, device))
    if sampling.repetition_penalty != 1:
        processors.append(RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)))
    if sampling.temperature not in (0, 1):
        processors.append(TemperatureLogitsWarper(float(sampling.temperature)))
    if sampling.top_k:
        processors.append(TopKLogitsWarper(sampling.top_k))
    if sampling.top_p < 1:
        processors.append(TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        processors.append(MinPLogitsWarper(sampling.min_p))
    return processors
