"""Judges an export against the model as it was trained, relative to how far tuning has moved that from the original."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from ftlaunch.data.images.processor import image_inputs
from ftlaunch.data.store import IGNORE_INDEX, Examples, images_of

MOST_SEQUENCES = 8
MOST_TOKENS = 2048
"""In all sequences together, once there are two."""
LONGEST_SEQUENCE = 512
PLACES_PER_SEQUENCE = 16
LEAST_KEPT = 0.95
LARGEST_ERROR = 0.1
"""Of the export's divergence from the tuned model, as a share of the original's."""
NEGLIGIBLE_DIVERGENCE = 1e-4
NO_MOVEMENT = 1e-7
"""A divergence that fp32 cannot tell from none."""


@dataclass(frozen=True)
class Probe:
    """A sequence from the training data, and the places whose predictions of the next token are compared."""

    ids: list[int]
    places: list[int]
    target: list[int] | None = None
    """An encoder-decoder's labels. `places` then counts in those."""


def probes_of(examples: Examples, encoder_decoder: bool) -> list[Probe]:
    """Takes sequences from all over the data, with places in their answers, where tuning shows."""
    sequences = []
    for number in dict.fromkeys(np.linspace(0, len(examples) - 1, MOST_SEQUENCES, dtype=int).tolist()):
        example = examples[number]
        sequences.append((example.input_ids, example.labels))
        if example.rejected_ids and example.rejected_labels:
            sequences.append((example.rejected_ids, example.rejected_labels))

    probes: list[Probe] = []
    for ids, labels in sequences[:MOST_SEQUENCES]:
        if len(probes) >= 2 and sum(len(probe.ids) for probe in probes) >= MOST_TOKENS:
            break
        if encoder_decoder:
            target = labels[:PLACES_PER_SEQUENCE]
            probes.append(Probe(ids[:LONGEST_SEQUENCE], list(range(len(target))), target))
            continue
        start = 0 if images_of(ids) else max(0, len(ids) - LONGEST_SEQUENCE)
        learned = [place for place, label in enumerate(labels[start + 1 :]) if label != IGNORE_INDEX]
        places = learned or [len(ids) - start - 1]  # GRPO's prompts have no labels.
        stride = -(-len(places) // PLACES_PER_SEQUENCE)
        probes.append(Probe(ids[start:] if start else ids, places[::stride]))
    return probes


class _InFp32(TorchFunctionMode):
    """Computes in fp32 on weights that stay in 16 bits. A 16-bit pass's own rounding would drown a small tuning."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("__get__", "size", "dim"):
            return function(*args, **kwargs or {})
        if name in ("__getitem__", "embedding"):  # They need only a few rows of a large table.
            return _widened(function(*args, **kwargs or {}))
        return function(*map(_widened, args), **{key: _widened(value) for key, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in (torch.bfloat16, torch.float16):
        return value.float()
    if value is torch.bfloat16 or value is torch.float16:
        return torch.float32
    return value


@torch.no_grad()
def predictions(model: Any, probes: list[Probe]) -> torch.Tensor:
    """Returns the model's log-probabilities at the probes' places, as (places, vocabulary)."""
    rows = []
    for probe in probes:
        tokens = torch.tensor([probe.ids])
        inputs = {"input_ids": tokens} | image_inputs([probe.ids], tokens)
        if probe.target:
            inputs["labels"] = torch.tensor([probe.target])
        with _InFp32():
            logits = model(**inputs, use_cache=False).logits
        # A reward model's score is the log-odds of winning against an answer that scores 0.
        logits = torch.cat([logits, 0 * logits], 1) if logits.ndim == 2 else logits[0, probe.places]
        rows.append(logits.log_softmax(-1, torch.float32))
    return torch.cat(rows)


@dataclass(frozen=True)
class Verdict:
    divergence: float
    """The mean KL divergence from the tuned model's predictions to the export's."""
    moved: float | None
    """The same to the original's; None where the original is no longer at hand."""
    kept: float | None
    """How far the export's predictions have come from the original's towards the tuned model's, where 1 is all the
    way. None if there is no way to go."""

    @property
    def keeps_the_tuning(self) -> bool:
        if self.kept is None or self.moved is None:
            return True
        return self.kept >= LEAST_KEPT and self.divergence <= max(LARGEST_ERROR * self.moved, NEGLIGIBLE_DIVERGENCE)

    def __str__(self) -> str:
        if self.kept is None:
            return f"is at a divergence of {self.divergence:.1g} from the tuned model"
        distances = f"its divergence from the tuned model is {self.divergence:.1g}, the original's {self.moved:.2g}"
        return f"keeps {self.kept:.0%} of the tuning ({distances})"


@dataclass(frozen=True)
class Reference:
    """What the tuned and the original model predict at the probes' places."""

    probes: list[Probe]
    tuned: torch.Tensor
    original: torch.Tensor | None

    def judge(self, exported: torch.Tensor, tokens: torch.Tensor | None = None) -> Verdict:
        """Judges an export's `predictions`. With `tokens`, they are those of only these tokens at each place."""

        def aligned(log_probs: torch.Tensor) -> torch.Tensor:
            return (log_probs if tokens is None else log_probs.gather(1, tokens)).double().log_softmax(-1)

        tuned = aligned(self.tuned)
        exported = exported.double().log_softmax(-1)
        if self.original is None:
            return Verdict(_divergence(tuned, exported), None, None)
        original = aligned(self.original)
        moved = _divergence(tuned, original)
        kept = _share_of_the_way(original, tuned, exported) if moved > NO_MOVEMENT else None
        return Verdict(_divergence(tuned, exported), moved, kept)


def _divergence(expected: torch.Tensor, found: torch.Tensor) -> float:
    return abs(float((expected.exp() * (expected - found)).nan_to_num(nan=0, posinf=torch.inf).sum(-1).mean()))


def _share_of_the_way(original: torch.Tensor, tuned: torch.Tensor, exported: torch.Tensor) -> float:
    """Regresses the export's change of each log-probability on the tuned model's, weighting likely tokens.

    Rounding noise that has nothing to do with the tuning averages out of this, where a lost update does not.
    """
    weights = (original.exp() + tuned.exp()) / 2
    wanted = (tuned - original).nan_to_num(0, 0, 0)
    found = (exported - original).nan_to_num(0, 0, 0)
    wanted -= (weights * wanted).sum(-1, keepdim=True)
    return float((weights * wanted * found).sum() / (weights * wanted * wanted).sum())
