"""Chooses each sequence's next token from its logits, on the device and by that sequence's own settings.

The host loads the settings and the random draws for a burst of tokens, and reads the results when it is over. Between
those, `Sampler.choose` waits for nothing and works on the same tensors each time, so a CUDA graph can hold it.
"""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ftlaunch.compute.passes import upload
from ftlaunch.failures.causes import NonFiniteError
from ftlaunch.generation.generator import Answer, Sampling
from ftlaunch.generation.grammars import Constraint, Constraints

LONGEST_BURST = 8
MOST_TOP_LOG_PROBS = 20


class Settings(NamedTuple):
    """The columns of the sampler's table, which has a row for each sequence."""

    is_greedy: Tensor
    temperature: Tensor
    log_prob_temperature: Tensor
    top_k: Tensor
    top_p: Tensor
    min_p: Tensor
    repetition_penalty: Tensor
    frequency_penalty: Tensor
    presence_penalty: Tensor


class Features(NamedTuple):
    """The work that any sequence of a batch needs. The rest is left out."""

    draws: bool
    candidates: int
    """How many of the likeliest tokens decide `top_k` and `top_p`; 0 without either."""
    min_p: bool
    penalties: bool
    offsets: bool
    top_log_probs: bool


class Sampler:
    """Samples for up to `rows` sequences at a time, from logits with `width` entries.

    Each answer has a seed of its own, so its draws depend neither on its neighbours nor on the number of processes.
    """

    def __init__(
        self,
        rows: int,
        width: int,
        device: torch.device,
        end_ids: Collection[int],
        suppressed_ids: Sequence[int],
        constraints: Constraints | None = None,
    ) -> None:
        self.rows = rows
        self._width = width
        self._device = device
        self._end_ids = end_ids
        self._suppressed_ids = upload(np.array([each for each in suppressed_ids if each < width], np.int64), device)
        self._constraints = constraints
        self._table = torch.ones(rows, len(Settings._fields) + LONGEST_BURST, device=device)
        self._results = torch.zeros(rows, LONGEST_BURST, 2 + 2 * MOST_TOP_LOG_PROBS, device=device)
        """For each token: it and its log-probability, then the likeliest tokens, then theirs."""
        self._step = torch.zeros(1, dtype=torch.long, device=device)
        self._streams: WeakKeyDictionary[Answer, np.random.RandomState] = WeakKeyDictionary()
        self._constraint_of: WeakKeyDictionary[Answer, Constraint] = WeakKeyDictionary()

    def load(self, answers: Sequence[Answer], steps: int) -> Features:
        """Prepares a burst of `steps` tokens for these answers, in the first rows. A grammar allows only one."""
        samplings = [answer.sampling for answer in answers]
        table = np.ones(self._table.shape, np.float32)
        for row, answer in enumerate(answers):
            values = [*self._settings_of(answer.sampling), *self._draws(answer, steps)]
            table[row, : len(values)] = values
        self._table.copy_(upload(table, self._device))
        self._step.zero_()

        cutting = [each.top_k or self._width for each in samplings if each.top_k or each.top_p < 1]
        features = Features(
            draws=any(each.temperature for each in samplings),
            candidates=min(self._width, max(cutting, default=0)),
            min_p=any(each.min_p for each in samplings),
            penalties=any(
                each.repetition_penalty != 1 or each.frequency_penalty or each.presence_penalty for each in samplings
            ),
            offsets=any(each.logit_bias or each.grammar for each in samplings),
            top_log_probs=any(each.top_log_probs for each in samplings),
        )
        if features.penalties:
            self._load_counts(answers)
        if features.offsets:
            self._load_offsets(answers)
        return features

    def choose(self, logits: Tensor, features: Features) -> Tensor:
        """Returns the next tokens as (sequences, 1), from `logits`, which is (sequences, width) in fp32."""
        rows = len(logits)
        settings = Settings(*self._table[:rows, : len(Settings._fields)].split(1, 1))
        log_probs = (logits / settings.log_prob_temperature).log_softmax(1)
        scores = self._penalized(logits, settings) if features.penalties else logits
        if features.offsets:
            scores = scores + self._offsets[:rows]
        if len(self._suppressed_ids):
            scores = scores.index_fill(1, self._suppressed_ids, -math.inf)

        chosen = scores.max(1, keepdim=True).indices
        if features.draws:
            drawn = self._drawn(_cut(scores / settings.temperature, settings, features))
            chosen = torch.where(settings.is_greedy > 0, chosen, drawn)
        if features.penalties:
            self._counts[:rows].scatter_add_(1, chosen, torch.ones_like(settings.temperature))

        results = [chosen.float(), log_probs.gather(1, chosen)]
        if features.top_log_probs:
            top = log_probs.topk(MOST_TOP_LOG_PROBS)
            results += [top.indices.float(), top.values]
        found = torch.cat(results, 1)[:, None]
        self._results[:rows, :, : found.shape[2]].index_copy_(1, self._step, found)
        self._step += 1
        return chosen

    def read(self, answers: Sequence[Answer], steps: int) -> None:
        """Adds the burst's tokens to the answers, each up to its end. It waits for the device once."""
        results = self._results.cpu().numpy()
        for row, answer in enumerate(answers):
            for result in results[row, :steps].tolist():
                if not answer.is_finished:
                    self._add(answer, result)

    def _add(self, answer: Answer, result: list[float]) -> None:
        token, log_prob, *top = result
        if not math.isfinite(log_prob):
            raise NonFiniteError("the sampling probabilities are NaN or infinite")
        completion = answer.completion
        completion.tokens.append(int(token))
        completion.log_probs.append(log_prob)
        if count := answer.sampling.top_log_probs:
            completion.top_log_probs.append(dict(zip(map(int, top[:count]), top[MOST_TOP_LOG_PROBS:], strict=False)))
        completion.has_ended = int(token) in self._end_ids
        answer.is_finished = completion.has_ended or len(completion.tokens) >= answer.room
        if answer.sampling.grammar:  # The end token too: a grammar that nothing fits allows only that.
            answer.failure = self._constraint_of[answer].add(int(token))
            answer.is_finished |= answer.failure is not None

    def _settings_of(self, sampling: Sampling) -> list[float]:
        """Returns a row of `Settings`."""
        return [
            not sampling.temperature,
            sampling.temperature or 1,
            sampling.log_prob_temperature,
            min(sampling.top_k, self._width),
            sampling.top_p,
            sampling.min_p or 0,
            sampling.repetition_penalty,
            sampling.frequency_penalty,
            sampling.presence_penalty,
        ]

    def _draws(self, answer: Answer, steps: int) -> list[float]:
        if not answer.sampling.temperature:
            return []
        if answer not in self._streams:
            # RandomState's stream is frozen across numpy versions, so a run keeps its samples through an upgrade.
            self._streams[answer] = np.random.RandomState(answer.request.seed)
        # Just under 1, so that rounding can never pick a token past the last possible one.
        return list(self._streams[answer].random_sample(steps).clip(max=1 - 1e-6))

    def _drawn(self, scores: Tensor) -> Tensor:
        draws = self._table[: len(scores), len(Settings._fields) :].index_select(1, self._step)
        cumulative = scores.softmax(1).cumsum(1)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:], right=True).clamp(max=self._width - 1)

    def _penalized(self, logits: Tensor, settings: Settings) -> Tensor:
        """Applies OpenAI's penalties, which count the answer, and transformers', which also counts the prompt."""
        counts = self._counts[: len(logits)]
        in_answer = counts.floor()
        scores = logits - settings.frequency_penalty * in_answer - settings.presence_penalty * in_answer.sign()
        repeated = torch.where(scores < 0, scores * settings.repetition_penalty, scores / settings.repetition_penalty)
        return torch.where(counts > 0, repeated, scores)

    def _load_counts(self, answers: Sequence[Answer]) -> None:
        counts = np.zeros((len(answers), self._width), np.float32)
        for row, answer in enumerate(answers):
            counts[row, [token for token in answer.request.prompt if token < self._width]] = 0.5
            np.add.at(counts[row], answer.completion.tokens, 1)
        self._counts[: len(answers)] = upload(counts, self._device)

    def _load_offsets(self, answers: Sequence[Answer]) -> None:
        offsets = np.zeros((len(answers), self._width), np.float32)
        for row, answer in enumerate(answers):
            sampling = answer.sampling
            offsets[row, list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            if sampling.grammar:
                if answer not in self._constraint_of:
                    assert self._constraints, "a grammar needs the generator to have a tokenizer"
                    self._constraint_of[answer] = self._constraints.begin(sampling.grammar)
                offsets[row, self._constraint_of[answer].forbidden()[: self._width]] = -math.inf
        self._offsets[: len(answers)] = upload(offsets, self._device)

    @cached_property
    def _counts(self) -> Tensor:
        """(rows, width): how often the answer has each token, plus a half if the prompt has it."""
        return torch.zeros(self.rows, self._width, device=self._device)

    @cached_property
    def _offsets(self) -> Tensor:
        """(rows, width): the bias of each token, or minus infinity where a grammar rules it out."""
        return torch.zeros(self.rows, self._width, device=self._device)


def _cut(scores: Tensor, settings: Settings, features: Features) -> Tensor:
    """Rules out the tokens beyond `top_k`, then `top_p`, then `min_p`, as transformers does."""
    if features.candidates:
        best = scores.topk(features.candidates).values
        last = torch.where(settings.top_k > 0, settings.top_k.clamp(max=features.candidates), features.candidates)
        lowest = best.gather(1, last.long() - 1)
        shares = best.masked_fill(best < lowest, -math.inf).softmax(1)
        kept = (shares.cumsum(1) - shares < settings.top_p).sum(1, keepdim=True).clamp(min=1)
        lowest = torch.where(settings.top_p < 1, torch.maximum(lowest, best.gather(1, kept - 1)), lowest)
        is_cut = (settings.top_k > 0) | (settings.top_p < 1)
        scores = scores.masked_fill(is_cut & (scores < lowest), -math.inf)
    if features.min_p:
        scores = scores.masked_fill(scores < scores.amax(1, keepdim=True) + settings.min_p.log(), -math.inf)
    return scores
