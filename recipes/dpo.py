"""Direct preference optimization, with trl's losses. The reference is the model that the run started from.

The loss is a mean over pairs. The two answers of a pair share their prompt, which is computed once.
"""

from contextlib import nullcontext
from typing import Any

import torch
from trl import DPOConfig, DPOTrainer
from trl.trainer import dpo_trainer

from ftlaunch.common.patching import replaced
from ftlaunch.compute.scoring import padded_batch
from ftlaunch.data.store import IGNORE_INDEX, Example
from ftlaunch.recipes.trl_adapter import LossOnly
from ftlaunch.training.recipe import Parts, Recipe


class DpoLoss(LossOnly, DPOTrainer):  # type: ignore[misc]
    """trl's DPO losses."""

    def _initialize(self, reference: Any, **options: Any) -> None:
        super(LossOnly, self).__init__(ref_model=reference, **options)

    def _loss(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        # Around its reference pass trl switches checkpointing off and on again, which loses the plan's offloading.
        with replaced(dpo_trainer, "disable_gradient_checkpointing", lambda *_: nullcontext()):
            loss: torch.Tensor = self._compute_loss(model, batch, return_outputs=False)
        return loss


class DpoRecipe(Recipe):
    """Raises the chosen answer above the rejected one, both measured against the reference."""

    task = "dpo"
    arguments_type = DPOConfig
    trainer_class = DpoLoss
    is_pure = True

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        args = self.arguments_type(**{"router_aux_loss_coef": 0.0, **arguments})
        if args.use_weighting:
            parts.scorer.extras.add("log_sum_sq_probs")
        return DpoLoss.around(self.trainer_class)(parts, args)

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        sequences = [pair.input_ids for pair in values] + [pair.rejected_ids or [] for pair in values]
        labels = [pair.labels for pair in values] + [pair.rejected_labels or [] for pair in values]
        batch = padded_batch(sequences, labels, self.args.device)
        batch["completion_mask"] = (batch.pop("labels") != IGNORE_INDEX).long()
        mean, metrics = self.trainer.loss_and_metrics(model, batch)
        self.sums["accuracy"] += metrics["rewards/accuracies"] * len(values)
        self.sums["margin"] += metrics["rewards/margins"] * len(values)
        total: torch.Tensor = mean * len(values)
        return total
