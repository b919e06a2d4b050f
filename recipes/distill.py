"""Distillation: the model learns a teacher's distribution of each token of an answer.

The answers are the rows' own or, on-policy, samples of the model itself. The loss is the mean divergence over their
tokens in the global batch.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ftlaunch.common.patching import replaced
from ftlaunch.compute.divergence import divergences, head_of
from ftlaunch.compute.scoring import host_batch
from ftlaunch.data.batches import seed_of
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples
from ftlaunch.generation.generator import Request, Sampling, generate_in
from ftlaunch.training.engines import OwnEngine
from ftlaunch.training.recipe import Item, Parts, Recipe
from ftlaunch.training.teacher import load_teacher


class DistillRecipe(Recipe):
    """Lowers the divergence between the model and `distill.teacher`."""

    task = "distill"
    is_pure = True

    def __init__(self, parts: Parts, arguments: dict[str, Any]) -> None:
        super().__init__(parts, arguments)
        context = self.context
        self._settings = context.config.distill
        self._teacher = load_teacher(context)
        with context.mesh.joint_pass(), self.trainer.accelerator.autocast():
            self._own_head = head_of(self.scorer.model, self.scorer.device)
            self._teachers_head = head_of(self._teacher.model, self._teacher.device)
        self._engine = OwnEngine(self) if self._settings.on_policy else None

    def items(self, examples: Examples, rows: list[int]) -> list[Item]:
        """On-policy, a held-out row is sampled with the same seed at each evaluation."""
        if self._engine and examples.split == "train":  # For a spare pass, which one rank makes alone.
            return [_item(_answered(examples[row].input_ids, self.context.record.vocabulary.end_ids)) for row in rows]
        return self._items(examples, rows, step=0)

    def local_batch(self, step: int, rows: list[int]) -> list[Item]:
        examples = self.context.train_rows
        return self._items(examples, self.context.local_rows(examples, rows), step)

    def loss(self, model: Any, values: list[Example]) -> torch.Tensor:
        settings = self._settings
        beta = float(bool(settings.on_policy)) if settings.beta is None else settings.beta
        batch = host_batch([each.input_ids for each in values], [each.labels for each in values])
        teachers = self._teachers_states(batch)

        def per_token(states: torch.Tensor) -> torch.Tensor:
            return divergences(self._own_head, states, self._teachers_head, teachers, beta, settings.temperature)

        with replaced(self.scorer, "per_token", per_token):
            total: torch.Tensor = model(**batch, fused_lm_head=True).log_probs.sum()
        return total

    @torch.no_grad()
    def _teachers_states(self, batch: dict[str, Any]) -> torch.Tensor:
        """Returns the input of the teacher's head at each label, as (labels, hidden)."""
        found = []

        def keep(states: torch.Tensor) -> torch.Tensor:
            found.append(states)
            return states.new_zeros(len(states))

        with replaced(self._teacher, "per_token", keep):
            self._teacher.score(**batch)
        return found[0]

    def _items(self, examples: Examples, rows: list[int], step: int) -> list[Item]:
        chosen = self._sampled(examples, rows, step) if self._engine else [examples[row] for row in rows]
        return list(map(_item, chosen))

    def _sampled(self, examples: Examples, rows: list[int], step: int) -> Sequence[Example]:
        """Has the model answer these rows."""
        assert self._engine
        seed = self.context.config.train.seed
        requests = [Request(examples.row(row).prompt_ids, seed_of(seed, step, row)) for row in rows]
        sampling = Sampling(max_new_tokens=self._settings.max_new_tokens, temperature=self._settings.temperature)
        with self._engine.session(len(rows)) as session:
            answers = generate_in(session, requests, sampling)
        return [_answered(request.prompt, answer.tokens) for request, answer in zip(requests, answers, strict=True)]


def _answered(prompt: list[int], answer: list[int]) -> Example:
    return Example(prompt + answer, [IGNORE_INDEX] * len(prompt) + answer)


def _item(example: Example) -> Item:
    return Item(example, len(example.input_ids), weight=sum(label != IGNORE_INDEX for label in example.labels[1:]))
