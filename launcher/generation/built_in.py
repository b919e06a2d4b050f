"""The generator that runs a model in this process."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import islice, takewhile
from typing import Any

import torch

from ftlaunch.data.store import images_of
from ftlaunch.generation.generator import Answer, Generator, Request, Sampling, Session, room_after
from ftlaunch.generation.grammars import Constraints
from ftlaunch.generation.plain_batch import PlainBatch, by_prompt
from ftlaunch.generation.proofs import Proofs, rescaling_length
from ftlaunch.generation.sampling import Sampler
from ftlaunch.generation.sequences import Prompts, Recomputed, Sequences, Unpadded
from ftlaunch.generation.slot_batch import SlotBatch
from ftlaunch.generation.slots import Slots, Speedups
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary

TOKENS_WITH_IMAGES = 1024
"""In one batch. Each stands for many patches in the vision tower."""


class BuiltInGenerator(Generator):
    """Generates with a loaded model.

    Attributes:
        batch_size: The most sequences that grow together.
        reserved_length: The cache is allocated at once for sequences of this length, and grows for longer ones.
            Without one, the free memory may allow fewer sequences than `batch_size`.
        device: Where the model takes its input.
    """

    def __init__(
        self,
        model: Any,
        shape: ModelShape,
        vocabulary: Vocabulary,
        batch_size: int = 16,
        *,
        tokenizer: Any = None,
        device: torch.device | None = None,
        speedups: Speedups | None = None,
    ) -> None:
        """Only grammars need the `tokenizer`."""
        self.model = model
        self.shape = shape
        self.batch_size = batch_size
        self.reserved_length = 0
        self.device = device or model.get_input_embeddings().weight.device
        self.proofs = Proofs(model, shape, self.device)
        self._vocabulary = vocabulary
        self._tokenizer = tokenizer
        self._constraints: Constraints | None = None
        self._speedups = speedups or Speedups()

    @contextmanager
    def session(self) -> Iterator[Session]:
        with self.running(), ExitStack() as open_batch:
            yield _Session(self, open_batch)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Turns off gradients and dropout. Gradient checkpointing, too, which would turn off the cache."""
        was_training = self.model.training
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.model.train(was_training)

    def batches(self, prompts: Prompts, most_tokens: float = math.inf) -> Iterator[list[int]]:
        """Yields the places of prompts of like length, the longest first, for `start`."""
        order = sorted(range(len(prompts)), key=lambda place: -len(prompts[place]))
        start = 0
        while start < len(order):
            size = max(1, int(min(self.batch_size, most_tokens / len(prompts[order[start]]))))
            yield order[start : start + size]
            start += size

    def start(self, prompts: Prompts, new_tokens: int) -> Sequences:
        """Reads the prompts, for a search that chooses its own tokens. Use it inside `running`."""
        kind = self.proofs.fastest(prompts, new_tokens)
        if kind is Unpadded and len(prompts) > 1:
            kind = Recomputed
        return kind(self.model, prompts, self.device)

    @cached_property
    def slots(self) -> Slots | None:
        """The model's continuous batching, if that has proven itself. Use it inside `running`."""
        is_spread = len(set(getattr(self.model, "hf_device_map", {}).values())) > 1
        if is_spread or not (self.shape.packable and self.shape.supports_sdpa):
            return None
        slots = Slots(self.model, self.shape, self.device, self._speedups)
        return slots if slots.prove() else None

    def sampler(self, rows: int, width: int) -> Sampler:
        vocabulary = self._vocabulary
        self._constraints = self._constraints or Constraints(self._tokenizer, vocabulary.end_ids, width)
        return Sampler(rows, width, self.device, vocabulary.end_ids, vocabulary.suppressed_ids, self._constraints)


class _Session:
    """Serves requests in their order: by continuous batching where it can, and otherwise a batch at a time."""

    def __init__(self, generator: BuiltInGenerator, open_batch: ExitStack) -> None:
        self._generator = generator
        self._open_batch = open_batch
        self._waiting: deque[Answer] = deque()
        self._advance: Callable[[], list[Answer]] = list
        """Steps the batch that is open, and returns nothing once that has no more to do."""
        self._longest_in_slots = rescaling_length(generator.model)

    def submit(self, request: Request, sampling: Sampling) -> Answer:
        answer = Answer(request, sampling, room_after(request.prompt, sampling, self._generator.shape))
        self._waiting.append(answer)
        return answer

    def step(self) -> list[Answer]:
        while self._waiting and self._waiting[0].is_finished:
            self._waiting.popleft()
        if (grown := self._advance()) or not self._waiting:
            return grown
        self._advance = list
        self._open_batch.close()
        if self._suits_slots(self._waiting[0]) and (slots := self._generator.slots):
            self._open_slots(slots)
        else:
            self._open_plain_batch()
        return self._advance()

    def _suits_slots(self, answer: Answer) -> bool:
        prompt = answer.request.prompt
        return not images_of(prompt) and len(prompt) + answer.room <= self._longest_in_slots

    def _open_slots(self, slots: Slots) -> None:
        generator = self._generator
        most_tokens = math.inf if generator.reserved_length else slots.tokens_that_fit()

        def rows_for(answer: Answer) -> int:
            """All slots are as long as the longest, so long sequences get fewer."""
            rows = generator.batch_size
            while rows > 1 and rows * (len(answer.request.prompt) + answer.room) > most_tokens:
                rows //= 2
            return rows

        rows = rows_for(self._waiting[0])
        sampler = generator.sampler(rows, slots.width)
        batch: SlotBatch = self._open_batch.enter_context(slots.batch(sampler, generator.reserved_length))

        def may_join(answer: Answer) -> bool:
            return self._suits_slots(answer) and rows <= rows_for(answer) <= 2 * rows

        def advance() -> list[Answer]:
            joining = takewhile(may_join, islice(self._waiting, rows))
            return batch.step(self._waiting, len(list(joining)))

        self._advance = advance

    def _open_plain_batch(self) -> None:
        generator = self._generator
        answers = list(islice(self._waiting, generator.batch_size))
        prompts = [answer.request.prompt for answer in answers]
        if any(map(images_of, prompts)):
            answers = answers[: max(1, TOKENS_WITH_IMAGES // max(map(len, prompts)))]
        kind = generator.proofs.fastest(prompts[: len(answers)], max(answer.room for answer in answers))
        if kind is Unpadded:
            answers = by_prompt(answers)[0]
        for answer in answers:
            self._waiting.remove(answer)
        batch = PlainBatch(generator.model, kind, answers, generator.device)
        sampler = generator.sampler(len(answers), batch.width)
        self._advance = lambda: batch.step(sampler)
