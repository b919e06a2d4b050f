"""A batch that begins together, for the models and prompts that cannot use slots."""

from typing import Any

import torch

from ftlaunch.data.store import images_of
from ftlaunch.generation.generator import Answer
from ftlaunch.generation.sampling import Sampler
from ftlaunch.generation.sequences import Sequences


class PlainBatch:
    """Grows answers one token at a time. Finished ones leave it, and a prompt that several share is computed once.

    Attributes:
        width: The number of logits for each token.
    """

    def __init__(self, model: Any, kind: type[Sequences], answers: list[Answer], device: torch.device) -> None:
        groups = by_prompt(answers)
        self._sequences = kind(model, [group[0].request.prompt for group in groups], device)
        self._rows = {answer: row for row, group in enumerate(groups) for answer in group}
        self.width = self._sequences.logits.shape[1]

    def step(self, sampler: Sampler) -> list[Answer]:
        """Adds a token to each answer that is not finished, and returns those."""
        answers = [answer for answer in self._rows if not answer.is_finished]
        if not answers:
            return []
        rows = [self._rows[answer] for answer in answers]
        if answers[0].completion.tokens:
            self._sequences.extend(rows, [answer.completion.tokens[-1] for answer in answers])
            rows = list(range(len(answers)))
            self._rows = dict(zip(answers, rows, strict=True))
        sampler.choose(self._sequences.logits[rows], sampler.load(answers, steps=1))
        sampler.read(answers, steps=1)
        return answers


def by_prompt(answers: list[Answer]) -> list[list[Answer]]:
    """Groups the answers that have the same prompt. Tokens do not tell images apart, so those stay alone."""
    groups: dict[object, list[Answer]] = {}
    for answer in answers:
        prompt = answer.request.prompt
        groups.setdefault(answer if images_of(prompt) else tuple(prompt), []).append(answer)
    return list(groups.values())
