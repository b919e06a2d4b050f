"""How likely a model finds the learned tokens of examples."""

from collections.abc import Sequence
from typing import Any

import torch

from ftlaunch.compute.scoring import Scorer, host_batch, sequence_scores
from ftlaunch.data.batches import split_by_budget
from ftlaunch.data.store import IGNORE_INDEX, images_of
from ftlaunch.evaluation.measures import Measure
from ftlaunch.generation.built_in import TOKENS_WITH_IMAGES
from ftlaunch.inference.progress import Advance
from ftlaunch.model.internals import transformers_model
from ftlaunch.model.shape import ModelShape

EXAMPLES_PER_PASS = 64
TOKENS_PER_PASS = 2048
EXAMPLES_SORTED_TOGETHER = 512
Labelled = tuple[list[int], list[int]]


class Likelihood:
    def __init__(self, model: Any, shape: ModelShape) -> None:
        self._scorer = Scorer(transformers_model(model))
        self._device = model.get_input_embeddings().weight.device
        self._pad_id = model.config.get_text_config().pad_token_id
        if shape.packable and not shape.takes_images and model.config._attn_implementation == "sdpa":
            self._scorer.try_packing(self._device)

    @torch.no_grad()
    def losses(self, sequences: Sequence[Labelled], advance: Advance) -> Measure:
        """Each one's mean loss, weighted by its learned tokens."""
        scorer = self._scorer
        first = 0 if scorer.model.config.is_encoder_decoder else 1
        counts = [max(1, sum(label != IGNORE_INDEX for label in labels[first:])) for _, labels in sequences]
        means = [0.0] * len(sequences)
        budget = TOKENS_WITH_IMAGES if any(images_of(ids) for ids, _ in sequences) else TOKENS_PER_PASS
        for start in range(0, len(sequences), EXAMPLES_SORTED_TOGETHER):
            lengths = [len(ids) for ids, _ in sequences[start : start + EXAMPLES_SORTED_TOGETHER]]
            for part in split_by_budget(lengths, EXAMPLES_PER_PASS, budget, scorer.packed):
                ids, labels = zip(*(sequences[start + place] for place in part), strict=True)
                scores = scorer.model(**host_batch(ids, labels), fused_lm_head=True)
                for place, total in zip(part, scores.log_probs.sum(1).tolist(), strict=True):
                    means[start + place] = -total / counts[start + place]
                advance(len(part))
        return Measure(means, counts)

    @torch.no_grad()
    def rewards(self, sequences: Sequence[list[int]], advance: Advance) -> list[float]:
        """A reward model's score of each."""
        scores: dict[int, float] = {}
        for part in split_by_budget(list(map(len, sequences)), EXAMPLES_PER_PASS, TOKENS_PER_PASS, self._scorer.packed):
            found = sequence_scores(self._scorer.model, [sequences[place] for place in part], self._pad_id)
            scores |= zip(part, found.tolist(), strict=True)
            advance(len(part))
        return [scores[place] for place in range(len(sequences))]
