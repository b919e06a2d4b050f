"""Odds ratio preference optimization: SFT on the chosen sequence, plus a push away from the rejected answer.

As in trl, the first part is a mean over all tokens of the chosen sequences, prompts included, and the second a mean
over pairs. So each pair's value carries the mean number of such tokens in its global batch.
"""

from dataclasses import dataclass
from typing import Any

import torch

from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.recipes.preferences import Labelled, PreferenceArguments, PreferenceRecipe
from ftlaunch.training.recipe import Item


@dataclass
class OrpoArguments(PreferenceArguments):
    beta: float = 0.1


class OrpoRecipe(PreferenceRecipe):
    """Learns the chosen sequence, and lowers the odds of the rejected answer against it."""

    task = "orpo"
    arguments_type = OrpoArguments
    is_pure = True

    def items(self, examples: Examples, rows: list[int], batch: list[int] | None = None) -> list[Item]:
        lengths = examples.chosen_lengths
        tokens = (float(lengths[batch].mean()) if batch else lengths.sum() / len(lengths)) - 1
        return [Item((examples[row], tokens), int(examples.lengths[row]), weight=1) for row in rows]

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        examples = self.context.train_rows
        return self.items(examples, self.context.local_rows(examples, rows), rows)

    def loss(self, model: Any, values: list[tuple[Example, float]]) -> torch.Tensor:
        pairs = [pair for pair, _ in values]
        tokens = values[0][1]
        sequences: list[Labelled] = [(pair.input_ids, pair.input_ids) for pair in pairs]
        sequences += [(pair.rejected_ids or [], pair.rejected_labels or []) for pair in pairs]
        log_probs = self.log_probs(model, sequences)
        starts = log_probs.new_tensor([pair.labels.count(IGNORE_INDEX) for pair in pairs] * 2)
        lengths = log_probs.new_tensor([len(ids) for ids, _ in sequences]) - starts
        in_answer = torch.arange(1, log_probs.shape[1] + 1, device=log_probs.device) >= starts[:, None]
        # An answer that is certain in fp32 would have infinite odds.
        means = ((log_probs * in_answer).sum(1) / lengths).clamp(max=-1e-7)
        chosen, rejected = (means - torch.log(-torch.expm1(means))).chunk(2)
        nll = -log_probs[: len(pairs)].sum() / tokens
        self.sums["accuracy"] += (chosen > rejected).sum()
        self.sums["nll"] += nll.detach()
        loss: torch.Tensor = nll - self.args.beta * torch.nn.functional.logsigmoid(chosen - rejected).sum()
        return loss
