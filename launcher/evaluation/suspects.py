"""The training rows that the tuned model still finds least likely. That is where wrong labels hide."""

import math
from os.path import commonprefix
from typing import Any

import numpy as np

from ftlaunch.data.images.files import thumbnails
from ftlaunch.data.images.placing import with_counts
from ftlaunch.data.selection import shuffled
from ftlaunch.data.store import Examples
from ftlaunch.evaluation.labels import LabelSet, distinct_examples
from ftlaunch.evaluation.likelihood import Likelihood
from ftlaunch.evaluation.turns import learned_answers
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.placement import best_device
from ftlaunch.inference.progress import progress

LISTED = 100
LEAST_LOSS = 0.1
DEFAULT_TOKENS = 1_000_000
"""Unless told otherwise, as many rows are searched as have this many tokens and patches of images."""
DEFAULT_TOKENS_ON_CPU = 100_000
ROWS_IN_MEMORY = 4096


def rows_to_search(trained: TrainedRun, wanted: int | None) -> list[int]:
    if trained.config.task != "sft" or wanted == 0:
        return []
    examples = Examples(trained.run.data, "train")
    numbers = shuffled(np.fromiter(distinct_examples(examples), np.int64), trained.config.train.seed, 0)
    budget = DEFAULT_TOKENS_ON_CPU if best_device(trained.config).type == "cpu" else DEFAULT_TOKENS
    tokens = budget / (1 + trained.record.shape.vision.patches_per_token)
    count = wanted or max(1, int((examples.lengths[numbers].cumsum() <= tokens).sum()))
    return sorted(numbers[:count].tolist())


def find_suspects(
    trained: TrainedRun,
    numbers: list[int],
    likelihood: Likelihood,
    generator: BuiltInGenerator,
    labels: LabelSet | None,
) -> list[dict[str, Any]]:
    """The least likely first: a label by its probability, and other answers by their mean loss."""
    examples = Examples(trained.run.data, "train")
    losses = list[float]()
    with progress("tuned: training rows", len(numbers)) as advance:
        for start in range(0, len(numbers), ROWS_IN_MEMORY):
            some = [examples[number] for number in numbers[start : start + ROWS_IN_MEMORY]]
            found = likelihood.losses([(each.input_ids, each.labels) for each in some], advance)
            losses += found.sums if labels else found.values
    worst = sorted((pair for pair in zip(losses, numbers, strict=True) if pair[0] >= LEAST_LOSS), reverse=True)[:LISTED]
    record = trained.record
    turns = [list(learned_answers(examples[number], record.shape.encoder_decoder)) for _, number in worst]
    prompts = _without_frame(trained, [each[0][0] for each in turns])
    suspects: list[dict[str, Any]] = [
        {
            "row": examples.origin(number),
            "loss": round(loss, 4),
            "prompt": prompt,
            "reference": "\n\n".join(trained.to_text(ids).strip() for _, ids in answers),
            **thumbnails(answers[0][0]),
        }
        for (loss, number), prompt, answers in zip(worst, prompts, turns, strict=True)
    ]
    if labels:
        choices = labels.choose(generator, [each[0][0] for each in turns], lambda _: None)
        for suspect, choice in zip(suspects, choices, strict=True):
            suspect |= {"probability": math.exp(-suspect["loss"]), **choice._asdict()}
    return suspects


def _without_frame(trained: TrainedRun, prompts: list[list[int]]) -> list[str]:
    """Prompts as text, without the turns that all of them begin and end with."""
    marks = set(trained.tokenizer.added_tokens_decoder)
    head = commonprefix(prompts) if len(prompts) > 1 else []  # noqa: RUF071 - these are no paths
    tail = commonprefix([each[::-1] for each in prompts]) if len(prompts) > 1 else []  # noqa: RUF071
    start, end = (max((at + 1 for at, token in enumerate(ids) if token in marks), default=0) for ids in (head, tail))
    texts = [with_counts(trained.tokenizer.decode(each[start : len(each) - end])).strip() for each in prompts]
    return [text.removeprefix("user\n") for text in texts]
