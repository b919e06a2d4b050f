"""Direct preference optimization, with trl's losses. The reference is the model that the run started from.

The loss is a mean over pairs. The two answers of a pair share their prompt, which is computed once.
"""

from typing import Any

import torch
from trl import DPOConfig, DPOTrainer

from ftlaunch.compute.scoring import padded_batch
from ftlaunch.data.store import IGNORE_INDEX, Example
from ftlaunch.recipes import trl_adapter
from ftlaunch.training.recipe import Parts, Recipe


class DpoRecipe(Recipe):
    task = "dpo"
    arguments_type, trainer_class = DPOConfig, DPOTrainer

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        args = self.arguments_type(**{"router_aux_loss_coef": 0.0, **arguments})
        if args.use_weighting:
            parts.scorer.extras.add("log_sum_sq_probs")
        return trl_adapter.create_trainer(self.trainer_class, parts, args)

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        sequences = [pair.input_ids for pair in values] + [pair.rejected_ids or [] for pair in values]
        labels = [pair.labels for pair in values] + [pair.rejected_labels or [] for pair in values]
        batch = padded_batch(sequences, labels, self.args.device)
        batch["completion_mask"] = (batch.pop("labels") != IGNORE_INDEX).long()
        mean, metrics = trl_adapter.compute_loss(self.trainer, model, batch, return_outputs=False)
        self.sums["accuracy"] += metrics["rewards/accuracies"] * len(values)
        self.sums["margin"] += metrics["rewards/margins"] * len(values)
        return mean * len(values)
