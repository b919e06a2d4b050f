"""The answers that an example teaches, read from its tokens, so that they are exactly what was learned."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from ftlaunch.data.images.processor import beginning
from ftlaunch.data.store import IGNORE_INDEX, Example, Examples, Row, read_manifest
from ftlaunch.inference.models import TrainedRun


@dataclass(frozen=True)
class Turn:
    row: int
    """Its place among the rows that are scored."""
    number: int
    """Among the row's learned answers, from 1."""
    prompt_ids: list[int]
    prompt: str | None
    """The message that it answers."""
    reference: str | None


def learns_answers_alone(trained: TrainedRun) -> bool:
    """Whether each stretch of learned tokens is one answer."""
    config = trained.config
    is_text = read_manifest(trained.run.data)["prompts"]["is_text"]
    return config.task_spec.has_labels and not is_text and config.data.train_on != "all"


def learned_answers(example: Example, encoder_decoder: bool) -> Iterator[tuple[list[int], list[int]]]:
    """The tokens before each answer, and its own."""
    if encoder_decoder:
        yield example.input_ids, example.labels
        return
    start = 0
    for is_learned, stretch in groupby(example.labels, IGNORE_INDEX.__ne__):
        tokens = list(stretch)
        if is_learned:
            yield beginning(example.input_ids, start), tokens
        start += len(tokens)


def turns_of(trained: TrainedRun, examples: Examples, numbers: list[int], rows: list[Row]) -> list[Turn]:
    """Every learned answer of these rows. Earlier answers in a prompt are the data's, not the model's."""
    record = trained.record
    turns = []
    has_stretches = learns_answers_alone(trained) and not record.shape.encoder_decoder

    def text(ids: list[int]) -> str:
        return trained.to_text(ids).strip()

    for place, (number, row) in enumerate(zip(numbers, rows, strict=True)):
        if (example := examples[number]).desirable is False:  # An answer is not wrong for differing from a bad one.
            continue
        answers = list(learned_answers(example, False)) if has_stretches and row.messages else []
        asked = _questions(row.messages)
        earlier = answers[:-1]
        # The middle of a long conversation may be cut out, and then it is not known which messages remain.
        shown = asked if len(asked) == len(earlier) else [None] * len(earlier)
        for count, ((prompt_ids, ids), question) in enumerate(zip(earlier, shown, strict=True), 1):
            if ids[-1] in record.vocabulary.end_ids:
                turns.append(Turn(place, count, prompt_ids, question, text(ids)))
        # The stored reference lacks special tokens, such as the marks around reasoning; the tokens may have been cut.
        is_whole = answers and answers[-1][1][-1] in record.vocabulary.end_ids
        reference = text(answers[-1][1]) if is_whole else row.reference
        last = row.messages[-1]["content"] if row.messages else None
        turns.append(Turn(place, len(earlier) + 1, row.prompt_ids, last, reference))
    return turns


def _questions(messages: list[dict[str, Any]]) -> list[str | None]:
    """The message before each learned answer in a prompt."""
    first = next((place for place, each in enumerate(messages) if each["role"] == "user"), len(messages))
    return [
        messages[place - 1]["content"]
        for place, each in enumerate(messages)
        if place > first and each["role"] == "assistant" and "weight" not in each
    ]
