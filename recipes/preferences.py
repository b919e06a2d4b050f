"""What the KTO, ORPO and reward recipes share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainingArguments

from ftlaunch.compute.scoring import host_batch
from ftlaunch.training.recipe import Parts, Recipe

Labelled = tuple[Sequence[int], Sequence[int]]


@dataclass
class PreferenceArguments(TrainingArguments):  # type: ignore[misc]
    disable_dropout: bool = True
    """Dropout's noise would be as large as the differences that these losses compare."""


class PreferenceRecipe(Recipe):
    """Turns dropout off, and scores whole sequences."""

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        trainer = super().create_trainer(parts, arguments)
        for module in parts.model.modules():
            if isinstance(module, torch.nn.Dropout) and trainer.args.disable_dropout:
                module.p = 0.0
        return trainer

    def log_probs(self, model: Any, sequences: Sequence[Labelled]) -> torch.Tensor:
        """Returns each label's log-probability, as (sequences, positions)."""
        batch = host_batch([ids for ids, _ in sequences], [labels for _, labels in sequences])
        log_probs: torch.Tensor = model(**batch, fused_lm_head=True).log_probs
        return log_probs
