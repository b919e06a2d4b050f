"""A closed set of labels: noticing one in the training data, and finding the likeliest of them for a prompt."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ftlaunch.data.store import Example, Examples, images_of
from ftlaunch.evaluation.turns import learned_answers, learns_answers_alone
from ftlaunch.generation.built_in import BuiltInGenerator
from ftlaunch.generation.sequences import Prompts, Sequences
from ftlaunch.inference.models import TrainedRun
from ftlaunch.inference.progress import Advance
from ftlaunch.model.generation import decoder_prompt

MOST_LABELS = 1000
LONGEST_LABEL = 32
MOST_UNIQUE = 0.1
"""The share of answers that may occur only once. It estimates how often a new row needs a label outside the set."""
BEAMS = 5
LEAST_SHARE = 0.01
"""The search follows this many beginnings, and none that has less than this share of the leader's probability."""
TOKENS_PER_BATCH = 4096


class Choice(NamedTuple):
    label: str
    confidence: float
    """The label's probability when the model may write nothing but labels."""


@dataclass
class _Node:
    children: dict[int, "_Node"] = field(default_factory=dict)
    label: str | None = None
    """Set where only this one can follow."""


class _Beam(NamedTuple):
    log_prob: float
    node: _Node
    parent: int = 0
    token: int = 0


@dataclass
class _Search:
    """One prompt's way through the tree of labels."""

    beams: list[_Beam]
    best: _Beam | None = None

    def step(self, candidates: list[_Beam]) -> None:
        candidates = sorted(candidates, key=lambda beam: -beam.log_prob)
        whole = [beam for beam in (self.best, *candidates) if beam and beam.node.label is not None]
        self.best = max(whole, key=lambda beam: beam.log_prob, default=None)
        begun = [beam for beam in candidates if beam.node.label is None]
        floor = candidates[0].log_prob + math.log(LEAST_SHARE)
        if self.best:  # A beginning can only lose probability.
            floor = max(floor, self.best.log_prob)
        self.beams = [beam for beam in begun[:BEAMS] if not beam.log_prob < floor]

    def choice(self) -> Choice:
        assert self.best and self.best.node.label is not None
        return Choice(self.best.node.label, round(math.exp(self.best.log_prob), 4))


@dataclass(frozen=True)
class LabelSet:
    labels: dict[tuple[int, ...], str]
    """Each label by its tokens, with the end token."""

    @property
    def names(self) -> list[str]:
        return sorted(set(self.labels.values()))

    def choose(self, generator: BuiltInGenerator, prompts: Prompts, advance: Advance) -> list[Choice]:
        """A beam search that may only spell labels."""
        longest = max(map(len, self.labels))
        shape = generator.shape
        if shape.max_positions and not shape.encoder_decoder:
            room = max(1, shape.max_positions - longest)
            prompts = [prompt if images_of(prompt) else prompt[-room:] for prompt in prompts]
        root = self._tree(generator.model)
        choices: dict[int, Choice] = {}
        with generator.running():
            for places in generator.batches(prompts, 1 if any(map(images_of, prompts)) else TOKENS_PER_BATCH):
                sequences = generator.start([prompts[place] for place in places], longest)
                choices |= zip(places, _search(sequences, root), strict=True)
                advance(len(places))
        return [choices[place] for place in range(len(prompts))]

    def _tree(self, model: Any) -> _Node:
        forced = tuple(decoder_prompt(model)[1:] if model.config.is_encoder_decoder else [])
        return _branches(
            {ids[len(forced) * (ids[: len(forced)] == forced) :]: name for ids, name in self.labels.items()}
        )


def _search(sequences: Sequences, root: _Node) -> list[Choice]:
    """Follows the tree of labels from each of these prompts."""
    searches = [_Search([_Beam(0.0, root)]) for _ in sequences.logits]
    active = searches
    while active:
        logits = sequences.logits.cpu()
        row = 0
        for search in active:
            candidates = list(_continued(search.beams, logits, row))
            row += len(search.beams)
            search.step(candidates)
        active = [search for search in active if search.beams]
        beams = [beam for search in active for beam in search.beams]
        if beams:
            sequences.extend([beam.parent for beam in beams], [beam.token for beam in beams])
    return [search.choice() for search in searches]


def _branches(labels: dict[tuple[int, ...], str]) -> _Node:
    """Each branch ends where it leaves no choice, since the rest of a label need not be computed."""
    node = _Node()
    for token in dict.fromkeys(ids[0] for ids in labels):
        rests = {ids[1:]: name for ids, name in labels.items() if ids[0] == token}
        node.children[token] = _branches(rests) if len(rests) > 1 else _Node(label=rests.popitem()[1])
    return node


def _continued(beams: list[_Beam], logits: torch.Tensor, first_row: int) -> Iterable[_Beam]:
    """Only the tokens that may follow share the probability. Otherwise an unsure model would favour short labels."""
    for row, beam in enumerate(beams, first_row):
        children = beam.node.children
        gains = logits[row, list(children)].log_softmax(0).tolist()
        for (token, child), gain in zip(children.items(), gains, strict=True):
            yield _Beam(beam.log_prob + gain, child, row, token)


def label_set(trained: TrainedRun) -> LabelSet | None:
    """The run's labels, if its answers are short and keep repeating."""
    record = trained.record
    if prompting := trained.known_answers:
        labels = {tuple(ids): trained.to_text(ids).strip() for ids in prompting.labels}
        return LabelSet(labels) if labels else None
    if not learns_answers_alone(trained) or trained.config.task_spec.examples != "responses" or record.data.has_tools:
        return None
    examples = Examples(trained.run.data, "train")
    counts: Counter[tuple[int, ...]] = Counter()
    for number in distinct_examples(examples):
        example = examples[number]
        without_images = Example(list(example.input_ids), example.labels)
        counts.update(tuple(ids) for _, ids in learned_answers(without_images, record.shape.encoder_decoder))
        if len(counts) > MOST_LABELS:
            return None
    whole = [ids for ids in counts if ids[-1] in record.vocabulary.end_ids]
    unique = sum(count == 1 for count in counts.values())
    if len(whole) < 2 or unique > MOST_UNIQUE * counts.total() or max(map(len, counts)) > LONGEST_LABEL:
        return None
    return LabelSet({ids: trained.to_text(ids).strip() for ids in whole})


def distinct_examples(examples: Examples) -> Iterable[int]:
    """Their numbers, without the repeats that weighted sources make, which follow each other."""
    last = None
    for number in range(len(examples)):
        if (this := (examples.origin(number), examples.lengths[number])) != last:
            yield number
        last = this
