"""Direct preference optimization, with trl's losses. The reference is the model that the run started from.

The loss is a mean over pairs. The two answers of a pair share their prompt, which is computed once.
"""

from typing import Any, Self

import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from ftlaunch.compute.scoring import padded_batch
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.model import internals
from ftlaunch.training.recipe import Item, Parts, Recipe


class DpoRecipe(Recipe, DPOTrainer):  # type: ignore[misc]
    arguments_type = DPOConfig

    @classmethod
    def build(cls, parts: Parts, arguments: dict[str, Any]) -> Self:
        args = DPOConfig(**{"router_aux_loss_coef": 0.0, **arguments})
        reference = None if parts.context.config.lora.enabled else parts.load_reference()
        recipe = cls(
            model=parts.model,
            ref_model=reference and reference.model,
            args=args,
            processing_class=parts.context.tokenizer,
            train_dataset=Dataset.from_dict({"prompt": ["a"], "chosen": ["b"], "rejected": ["c"]}),  # never read
        )
        internals.use_reference(recipe, reference and reference.model)
        if reference:
            reference.install()
        if args.use_weighting:
            parts.scorer.extras.add("log_sum_sq_probs")
        return recipe

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        return [Item(examples[row], int(examples.lengths[row]), weight=1) for row in rows]

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        sequences = [pair.input_ids for pair in values] + [pair.rejected_ids or [] for pair in values]
        labels = [pair.labels for pair in values] + [pair.rejected_labels or [] for pair in values]
        batch = padded_batch(sequences, labels, self.args.device)
        batch["completion_mask"] = (batch.pop("labels") != IGNORE_INDEX).long()
        mean = internals.trl_loss(self, model, batch, return_outputs=False)
        metrics = internals.take_trl_metrics(self)
        self.sums["accuracy"] += metrics["rewards/accuracies"] * len(values)
        self.sums["margin"] += metrics["rewards/margins"] * len(values)
        return mean * len(values)
