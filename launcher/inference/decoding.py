"""Continues many prompts at once. What they begin with is computed once, and finished sequences leave the batch."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from ftlaunch.compute.sampling import Sampling
from ftlaunch.data.images.processor import image_inputs
from ftlaunch.data.store import images_of
from ftlaunch.inference.answers import generate_ids, logits_agree
from ftlaunch.inference.progress import Advance
from ftlaunch.model.generation import decoder_prompt
from ftlaunch.run.folder import RunRecord

Prompts = Sequence[list[int]]
TOKENS_WITH_IMAGES = 1024
"""In one batch. Each stands for many patches in the vision tower."""


class Sequences(Protocol):
    logits: Tensor
    """(sequences, vocabulary), of each one's next token."""

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        """Replaces the sequences with these of them, each one token longer. One may be named several times."""


class _Cached:
    """For a model in which tokens meet only in attention: its padding may lie behind the shared beginning."""

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        self._device = model.get_input_embeddings().weight.device
        shared = list(commonprefix([prompt[:-1] for prompt in prompts]))  # noqa: RUF071 - these are no paths
        self._mask = torch.ones(1, 0, dtype=torch.long, device=self._device)
        if shared:
            self._read([shared])
        self._keep([0] * len(prompts))
        self._read([prompt[len(shared) :] for prompt in prompts])

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        self._keep(parents)
        self._read([[token] for token in tokens])

    def _keep(self, parents: list[int]) -> None:
        if parents != list(range(len(self._mask))):
            kept = torch.tensor(parents, device=self._device)
            if self._mask.shape[1]:
                self._cache.reorder_cache(kept)
            self._mask = self._mask[kept]

    @torch.no_grad()
    def _read(self, pieces: Prompts) -> None:
        rows = [torch.tensor(piece) for piece in pieces]
        tokens = pad_sequence(rows, True, 0, "left").to(self._device)
        real = pad_sequence([torch.ones_like(row) for row in rows], True, 0, "left").to(self._device)
        self._mask = torch.cat([self._mask, real], 1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        inputs = {"input_ids": tokens, "attention_mask": self._mask, "position_ids": positions}
        self.logits = self._model(**inputs, cache=self._cache, use_cache=True, logits_to_keep=1).logits[:, -1].float()


class _Pictured:
    """For one prompt with images, which are read once. The model counts the positions that follow them."""

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self._model, self._cache = model, DynamicCache(config=model.config)
        tokens = torch.tensor(prompts, device=model.get_input_embeddings().weight.device)
        self._read(tokens, **image_inputs(prompts, tokens))

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        device = self._model.get_input_embeddings().weight.device
        self._cache.reorder_cache(torch.tensor(parents, device=device))
        self._read(torch.tensor(tokens, device=device)[:, None])

    @torch.no_grad()
    def _read(self, tokens: Tensor, **images: Tensor) -> None:
        output = self._model(input_ids=tokens, **images, cache=self._cache, use_cache=True, logits_to_keep=1)
        self.logits = output.logits[:, -1].float()


class _Recomputed:
    """For any model: each step reads whole sequences, in groups of one length, which need no padding."""

    def __init__(self, model: Any, prompts: Prompts) -> None:
        self._model, self._prompts = model, list(prompts)
        self._answers = [decoder_prompt(model) if model.config.is_encoder_decoder else [] for _ in prompts]
        self._read()

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        self._prompts = [self._prompts[parent] for parent in parents]
        self._answers = [[*self._answers[parent], token] for parent, token in zip(parents, tokens, strict=True)]
        self._read()

    @torch.no_grad()
    def _read(self) -> None:
        device, by_length = self._model.get_input_embeddings().weight.device, defaultdict(list)
        for place, prompt in enumerate(self._prompts):
            by_length[len(prompt)].append(place)
        found: dict[int, Tensor] = {}
        for places in by_length.values():
            prompts = torch.tensor([self._prompts[place] for place in places], device=device)
            answers = prompts.new_tensor([self._answers[place] for place in places])
            inputs: dict[str, Any] = {"input_ids": prompts, "decoder_input_ids": answers}
            if not self._model.config.is_encoder_decoder:
                inputs = {"input_ids": torch.cat([prompts, answers], 1), "logits_to_keep": 1}
                inputs |= image_inputs([self._prompts[place] for place in places], inputs["input_ids"])
            output = self._model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]), use_cache=False)
            found |= zip(places, output.logits[:, -1].float().clone(), strict=True)
        self.logits = torch.stack([found[place] for place in range(len(found))])


def _cache_is_right(model: Any, kind: Any = _Cached, prompts: Prompts = ([5, 6, 7], [5, 6, 20, 21, 22, 23])) -> bool:
    try:
        both: list[Sequences] = [kind(model, prompts), _Recomputed(model, prompts)]
        for sequences in both:
            sequences.extend([len(prompts) - 1, 0, 0], [8, 9, 10])
    except (AttributeError, TypeError, ValueError, IndexError, RuntimeError):
        return False
    return logits_agree(model, both[0].logits, both[1].logits)


class Decoder:
    def __init__(self, model: Any, record: RunRecord, batch_size: int) -> None:
        self.model, self.record, self._batch_size = model, record, batch_size
        shape, text = record.shape, model.config.get_text_config()
        # A window would count the padding, and some models rescale their positions from a certain length on.
        limits = (getattr(text, name, None) for name in ("sliding_window", "original_max_position_embeddings"))
        can_cache = shape.packable and not shape.encoder_decoder and _cache_is_right(model)
        self.longest_cached = min(filter(None, (*limits, shape.max_positions, math.inf))) if can_cache else 0
        self._caches_images: bool | None = None

    def batches(self, prompts: Prompts, most_tokens: float = math.inf) -> Iterator[list[int]]:
        """The places of prompts of like length, the longest first."""
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        start = 0
        while start < len(order):
            size = max(1, int(min(self._batch_size, most_tokens / len(prompts[order[start]]))))
            yield order[start : start + size]
            start += size

    def start(self, prompts: Prompts, new_tokens: int) -> Sequences:
        if len(prompts) == 1 and images_of(prompts[0]):
            if self._caches_images is None:
                self._caches_images = _cache_is_right(self.model, _Pictured, prompts)
            return (_Pictured if self._caches_images else _Recomputed)(self.model, prompts)
        return (_Cached if self._fits_cache(prompts, new_tokens) else _Recomputed)(self.model, prompts)

    def _fits_cache(self, prompts: Prompts, new_tokens: int) -> bool:
        return max(map(len, prompts)) + new_tokens <= self.longest_cached and not any(map(images_of, prompts))

    def greedy(self, prompts: Prompts, max_new_tokens: int, advance: Advance) -> list[list[int]]:
        """Each prompt's likeliest tokens, up to and with an end token."""
        answers: dict[int, list[int]] = {}
        for places in self.batches(prompts, TOKENS_WITH_IMAGES if any(map(images_of, prompts)) else math.inf):
            answers |= zip(places, self._greedy([prompts[place] for place in places], max_new_tokens), strict=True)
            advance(len(places))
        return [answers[place] for place in range(len(prompts))]

    def _greedy(self, prompts: Prompts, max_new_tokens: int) -> list[list[int]]:
        if not self._fits_cache(prompts, max_new_tokens):
            return generate_ids(self.model, self.record, prompts, Sampling(max_new_tokens=max_new_tokens))
        vocabulary, sequences = self.record.vocabulary, _Cached(self.model, prompts)
        answers: list[list[int]] = [[] for _ in prompts]
        active = answers
        while True:
            sequences.logits[:, vocabulary.suppressed_ids] = -math.inf
            for answer, token in zip(active, sequences.logits.argmax(1).tolist(), strict=True):
                answer.append(token)
            going = [row for row, answer in enumerate(active) if answer[-1] not in vocabulary.end_ids]
            if not going or len(active[0]) == max_new_tokens:
                return answers
            active = [active[row] for row in going]
            sequences.extend(going, [answer[-1] for answer in active])
