"""A reward model: it learns to score the chosen answer above the rejected one, by the row's margin if it has one.

The loss is a mean over pairs. The result is transformers' sequence classifier with one label.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ftlaunch.compute.scoring import sequence_scores
from ftlaunch.data.store import Example
from ftlaunch.recipes.preferences import PreferenceArguments, PreferenceRecipe


@dataclass
class RewardArguments(PreferenceArguments):
    center_rewards_coefficient: float | None = None
    """The weight of a penalty that keeps the scores around 0."""


class RewardRecipe(PreferenceRecipe):
    """Trains a head that scores a whole sequence."""

    task = "reward"
    arguments_type = RewardArguments
    is_pure = True

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        sequences = [pair.input_ids for pair in values] + [pair.rejected_ids or [] for pair in values]
        scores = sequence_scores(model, sequences, self.context.record.vocabulary.pad_id)
        chosen, rejected = scores.chunk(2)
        margins = chosen - rejected
        self.sums["accuracy"] += ((margins.detach().sign() + 1) / 2).sum()  # A new head ties everywhere.
        self.sums["margin"] += margins.detach().sum()
        off_centre = (self.args.center_rewards_coefficient or 0) * (chosen + rejected).square()
        wanted = margins.new_tensor([pair.margin or 0.0 for pair in values])
        loss: torch.Tensor = (off_centre - torch.nn.functional.logsigmoid(margins - wanted)).sum()
        return loss
