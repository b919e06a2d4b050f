"""The ways to compute the next logits of growing sequences, from the fastest to the one that suits any model."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import CacheLayerMixin, DynamicCache
from transformers.modeling_outputs import BaseModelOutput

from ftlaunch.data.images.processor import image_inputs
from ftlaunch.model.generation import decoder_prompt

Prompts = Sequence[list[int]]


class Sequences(ABC):
    """A batch of sequences, which begin as `prompts`. Call it without gradients."""

    logits: Tensor
    """(sequences, vocabulary) in fp32, of each one's next token."""

    def __init__(self, model: Any, prompts: Prompts, device: torch.device) -> None:
        self._model = model
        self._device = device
        self._count = len(prompts)
        self._start(prompts)

    def extend(self, parents: list[int], tokens: list[int]) -> None:
        """Replaces the sequences with these of them, each one token longer. One may be named several times."""
        if parents != list(range(self._count)):
            self._select(torch.tensor(parents, device=self._device))
            self._count = len(parents)
        self._append(torch.tensor(tokens, device=self._device)[:, None])

    @abstractmethod
    def _start(self, prompts: Prompts) -> None:
        """Reads the prompts, and sets `logits`."""

    @abstractmethod
    def _select(self, rows: Tensor) -> None:
        """Keeps these of the sequences, in this order."""

    @abstractmethod
    def _append(self, tokens: Tensor) -> None:
        """Reads (sequences, 1) more tokens, and sets `logits`."""

    def _forward(self, **inputs: Any) -> Any:
        output = self._model(**inputs)
        self.logits = output.logits[:, -1].float().to(self._device)
        return output

    def _padded(self, rows: Prompts, side: str) -> tuple[Tensor, Tensor]:
        """Returns the rows as one tensor, and its attention mask."""
        tensors = [torch.tensor(row) for row in rows]
        tokens = pad_sequence(tensors, True, 0, side)
        mask = pad_sequence([torch.ones_like(row) for row in tensors], True, 0, side)
        return tokens.to(self._device), mask.to(self._device)


class LeftPadded(Sequences):
    """Pads the prompts on the left, and keeps transformers' cache."""

    _mask: Tensor

    def _start(self, prompts: Prompts) -> None:
        self._begin_cache(len(prompts))
        tokens, mask = self._padded(prompts, "left")
        self._read(tokens, mask, **image_inputs(prompts, tokens))

    def _select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]

    def _append(self, tokens: Tensor) -> None:
        self._read(tokens, torch.ones_like(tokens))

    def _begin_cache(self, count: int) -> None:
        self._cache = DynamicCache(config=self._model.config)
        self._mask = torch.ones(count, 0, dtype=torch.long, device=self._device)
        layers = self._cache.layers
        self._is_recurrent = bool(layers) and not any(isinstance(layer, CacheLayerMixin) for layer in layers)

    def _read(self, tokens: Tensor, mask: Tensor, **images: Tensor) -> None:
        self._mask = torch.cat([self._mask, mask], 1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        self._forward(
            input_ids=tokens,
            # A model without attention, such as Mamba, multiplies the new tokens by the mask, and needs only theirs.
            attention_mask=mask if self._is_recurrent else self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
            **images,
        )


class SharedBeginning(LeftPadded):
    """Computes once what all prompts begin with. The padding then lies behind that, which only attention ignores."""

    def _start(self, prompts: Prompts) -> None:
        shared = list(commonprefix([prompt[:-1] for prompt in prompts]))  # noqa: RUF071 - these are no paths
        if not shared or len(prompts) == 1:
            super()._start(prompts)
            return
        self._begin_cache(1)
        self._read(*self._padded([shared], "left"))
        self._select(torch.zeros(len(prompts), dtype=torch.long, device=self._device))
        self._read(*self._padded([prompt[len(shared) :] for prompt in prompts], "left"))


class Unpadded(Sequences):
    """Continues one prompt with a cache, and leaves it to the model to count positions."""

    def _start(self, prompts: Prompts) -> None:
        self._cache = DynamicCache(config=self._model.config)
        tokens = torch.tensor(prompts, device=self._device)
        self._append(tokens, **image_inputs(prompts, tokens))

    def _select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)

    def _append(self, tokens: Tensor, **images: Tensor) -> None:
        self._forward(input_ids=tokens, **images, cache=self._cache, use_cache=True, logits_to_keep=1)


class EncodedOnce(Sequences):
    """Runs an encoder-decoder's encoder once, and keeps its decoder's cache."""

    def _start(self, prompts: Prompts) -> None:
        tokens, self._mask = self._padded(prompts, "right")
        opening = tokens.new_tensor([decoder_prompt(self._model)] * len(prompts))
        output = self._forward(input_ids=tokens, attention_mask=self._mask, decoder_input_ids=opening, use_cache=True)
        self._encoded = output.encoder_last_hidden_state
        self._cache = output.cache

    def _select(self, rows: Tensor) -> None:
        self._cache.reorder_cache(rows)
        self._mask = self._mask[rows]
        self._encoded = self._encoded[rows.to(self._encoded.device)]

    def _append(self, tokens: Tensor) -> None:
        self._forward(
            encoder_outputs=BaseModelOutput(last_hidden_state=self._encoded),
            attention_mask=self._mask,
            decoder_input_ids=tokens,
            cache=self._cache,
            use_cache=True,
        )


class Recomputed(Sequences):
    """Reads whole sequences for each token, as training does, in groups of one length that need no padding."""

    def _start(self, prompts: Prompts) -> None:
        self._prompts = list(prompts)
        opening = decoder_prompt(self._model) if self._model.config.is_encoder_decoder else []
        self._answers = torch.tensor([opening] * len(prompts), dtype=torch.long, device=self._device)
        self._read()

    def _select(self, rows: Tensor) -> None:
        self._prompts = [self._prompts[row] for row in rows.tolist()]
        self._answers = self._answers[rows]

    def _append(self, tokens: Tensor) -> None:
        self._answers = torch.cat([self._answers, tokens], 1)
        self._read()

    def _read(self) -> None:
        by_length = defaultdict(list)
        for row, prompt in enumerate(self._prompts):
            by_length[len(prompt)].append(row)
        logits: dict[int, Tensor] = {}
        for rows in by_length.values():
            self._read_group([self._prompts[row] for row in rows], self._answers[rows])
            logits |= zip(rows, self.logits.clone(), strict=True)
        self.logits = torch.stack([logits[row] for row in range(len(logits))])

    def _read_group(self, prompts: Prompts, answers: Tensor) -> None:
        tokens = torch.tensor(prompts, device=self._device)
        if self._model.config.is_encoder_decoder:
            inputs: dict[str, Any] = {"decoder_input_ids": answers}
        else:
            tokens = torch.cat([tokens, answers], 1)
            inputs = {"logits_to_keep": 1, **image_inputs(prompts, tokens)}
        self._forward(input_ids=tokens, attention_mask=torch.ones_like(tokens), use_cache=False, **inputs)
