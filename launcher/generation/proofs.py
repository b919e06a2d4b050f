"""Finds the fastest way to continue prompts that gives, on this model, what a plain forward pass gives."""

import math
from typing import Any

import torch

from ftlaunch.data.store import images_of
from ftlaunch.generation.sequences import (
    EncodedOnce,
    LeftPadded,
    Prompts,
    Recomputed,
    Sequences,
    SharedBeginning,
    Unpadded,
)
from ftlaunch.model.shape import ModelShape

TRIAL_PROMPTS = ([5, 6, 7], [5, 6, 20, 21, 22, 23])
UNSUPPORTED = (AttributeError, TypeError, ValueError, IndexError, KeyError, RuntimeError)
"""What models raise when they are given a cache, a mask or positions that they do not take."""


class Proofs:
    """Tries each way once, when it is first wanted."""

    def __init__(self, model: Any, shape: ModelShape, device: torch.device) -> None:
        self._model = model
        self._shape = shape
        self._device = device
        self._verdicts: dict[tuple[type[Sequences], bool], bool] = {}

    def fastest(self, prompts: Prompts, new_tokens: int) -> type[Sequences]:
        """Returns the way for these prompts. `Unpadded` takes only one of them at a time."""
        pictured = [prompt for prompt in prompts if images_of(prompt)]
        candidates: list[type[Sequences]] = [LeftPadded, Unpadded]
        if self._shape.encoder_decoder:
            candidates = [EncodedOnce]
        elif pictured and len(prompts) == 1:
            candidates = [Unpadded]
        elif not pictured and max(map(len, prompts)) + new_tokens <= self._longest_with_gaps():
            candidates = [SharedBeginning, *candidates]
        for kind in candidates:
            key = (kind, bool(pictured))
            if key not in self._verdicts:
                self._verdicts[key] = self._is_right(kind, pictured[:1])
            if self._verdicts[key]:
                return kind
        return Recomputed

    def _longest_with_gaps(self) -> float:
        """Returns how long sequences may grow while there is padding in their middle."""
        if not self._shape.packable:
            return 0
        window = getattr(self._model.config.get_text_config(), "sliding_window", None)  # It would count the padding.
        return min(window or math.inf, rescaling_length(self._model))

    def _is_right(self, kind: type[Sequences], pictured: Prompts) -> bool:
        """Compares the logits of two steps, in which sequences are reordered and repeated, with `Recomputed`'s."""
        prompts = [*pictured, *TRIAL_PROMPTS][: 1 if kind is Unpadded else 2]
        try:
            found = self._trial(kind, prompts)
        except torch.OutOfMemoryError:
            raise
        except UNSUPPORTED:
            return False
        expected = self._trial(Recomputed, prompts)
        gap = (found - expected).abs().mean() / expected.std()
        # NaN is no fault of the cache. Sampling names it.
        return bool(gap <= tolerance_for(self._model, self._device)) or not bool(expected.isfinite().any())

    def _trial(self, kind: type[Sequences], prompts: Prompts) -> torch.Tensor:
        sequences = kind(self._model, prompts, self._device)
        sequences.extend([len(prompts) - 1, 0, 0], [8, 9, 10])
        sequences.extend([0, 2], [11, 12])
        return sequences.logits


def tolerance_for(model: Any, device: torch.device) -> float:
    """Returns how far rounding alone may move the logits, as a share of their spread."""
    is_fp32 = model.dtype == torch.float32 and not torch.is_autocast_enabled(device.type)
    return 1e-4 if is_fp32 and not getattr(model, "is_quantized", False) else 0.1


def rescaling_length(model: Any) -> float:
    """Returns the length beyond which a model treats positions otherwise, which no short trial would show."""
    text = model.config.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope" or rope.get("llama_4_scaling_beta"):
        return float(rope.get("original_max_position_embeddings") or text.original_max_position_embeddings)
    return math.inf
