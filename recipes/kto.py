"""Kahneman-Tversky optimization, from answers that are each marked good or bad. The loss is a mean over answers.

An answer counts as a gain or a loss against a baseline: how far the model has moved on answers to other prompts. That
is estimated once for the global batch, where trl does so for each micro-batch. Held-out rows have a baseline of 0.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from ftlaunch.config.schema import Config
from ftlaunch.data.lengths import length_limit
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.findings import Finding, warning
from ftlaunch.recipes.preferences import Labelled, PreferenceArguments, PreferenceRecipe
from ftlaunch.training.batch_sums import sum_over_batch
from ftlaunch.training.recipe import Item, Parts

MOST_IMBALANCE = 2


@dataclass
class KtoArguments(PreferenceArguments):
    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    loss_type: Literal["kto", "apo_zero_unpaired"] = "kto"


class KtoRecipe(PreferenceRecipe):
    """Raises good answers above a baseline, and lowers bad ones below it."""

    task = "kto"
    arguments_type = KtoArguments
    is_pure = True
    _baseline = 0.0

    @classmethod
    def check(cls, config: Config, data: Path) -> list[Finding]:
        examples = Examples(data, "train")
        options = config.trainer_args
        good = examples.chosen_count
        bad = len(examples) - good
        message = f"{good:,} answers are marked good and {bad:,} bad"
        if not (good and bad):
            return [warning("data_verdict", message, "add both kinds; good answers alone are for recipe=sft_lora")]
        ratio = good * options.get("desirable_weight", 1) / (bad * options.get("undesirable_weight", 1) or 1)
        if 1 / MOST_IMBALANCE <= ratio <= MOST_IMBALANCE:
            return []
        name, weight = ("undesirable", good / bad) if good > bad else ("desirable", bad / good)
        fix = f"set trainer_args.{name}_weight={weight:.3g}, and leave the other weight at 1"
        return [warning("data_verdict", f"{message}, so one kind outweighs the other", fix)]

    def create_trainer(self, parts: Parts, arguments: dict[str, Any]) -> Any:
        trainer = super().create_trainer(parts, arguments)
        trainer.ref_model = None if self.context.config.lora.enabled else parts.load_reference().model
        return trainer

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        self._baseline = self._estimate_kl(rows) if self.args.loss_type == "kto" and len(rows) > 1 else 0.0
        self.step_result.values["kl"] = self._baseline
        return super().local_batch(step, rows)

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        args = self.args
        ratios = self._log_ratios(model, values)
        is_good = torch.tensor([each.desirable for each in values], device=ratios.device)
        signs = torch.where(is_good, 1.0, -1.0)
        self.sums["accuracy"] += (signs * ratios > 0).sum()
        gains = args.beta * signs * (ratios - (self._baseline if model.training else 0))
        return (torch.where(is_good, args.desirable_weight, args.undesirable_weight) * torch.sigmoid(-gains)).sum()

    def _log_ratios(self, model: Any, values: list[Example]) -> torch.Tensor:
        """Returns each answer's log-probability less that under the starting weights, as (answers,)."""
        sequences: list[Labelled] = [(each.input_ids, each.labels) for each in values]
        tuned = self.log_probs(model, sequences).sum(1)
        reference = self.trainer.ref_model
        with torch.no_grad(), nullcontext() if reference else self.model.disable_adapter():
            original = self.log_probs(reference or self.model, sequences).sum(1)
        return tuned - original.to(tuned.device)

    def _estimate_kl(self, rows: list[int]) -> float:
        """Estimates how far the model has moved, by giving each prompt the answer of the row before it."""
        context = self.context
        examples = self.context.train_rows
        items = []
        limit = length_limit(context.config, context.record.shape).tokens
        for place in range(context.mesh.data_rank, len(rows), context.mesh.data_world):
            own = examples[rows[place]]
            other = examples[rows[place - 1]]
            prompt = own.input_ids[: own.labels.count(IGNORE_INDEX)]
            answer = other.input_ids[other.labels.count(IGNORE_INDEX) :][: limit - len(prompt)]
            mismatched = Example(prompt + answer, [IGNORE_INDEX] * len(prompt) + answer)
            items.append(Item(mismatched, len(mismatched.input_ids), weight=1))
        total = sum_over_batch(self, items, lambda values: self._log_ratios(self.model, values).sum())
        return max(0.0, float(total) / len(rows))
