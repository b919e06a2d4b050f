"""Continuous batching: sequences grow together, and a waiting one takes the place of each that finishes."""

from collections import deque
from functools import partial
from itertools import count
from os.path import commonprefix
from typing import Any

import numpy as np
import torch

from ftlaunch.compute.passes import upload
from ftlaunch.generation.generator import Answer
from ftlaunch.generation.graphs import Graphs
from ftlaunch.generation.sampling import LONGEST_BURST, Features, Sampler
from ftlaunch.generation.slot_attention import SlotPass
from ftlaunch.generation.slot_cache import SlotCache, aligned

PREFILL_TOKENS = {"cuda": 4096, "mps": 1024, "cpu": 1024}
"""The most tokens of prompts that one pass reads."""
MOST_PADDING = 1.25
WORTH_SHARING = 16
"""A prompt waits for another to be read if that saves it so many tokens."""
SHORTEST_GRAPH = 512


class SlotBatch:
    """The answers under way hold the first slots of the cache, in order.

    A slot holds all of its sequence but the last token. A decoding step reads that token, and chooses the next.
    """

    def __init__(self, model: Any, cache: SlotCache, sampler: Sampler, graphs: Graphs | None) -> None:
        self.answers: list[Answer] = []
        self._model = model
        self._cache = cache
        self._sampler = sampler
        self._graphs = graphs
        self._device = cache.keys.device
        self._slots = torch.arange(cache.slots, device=self._device)[:, None]
        self._state = torch.zeros(3, cache.slots, 1, dtype=torch.long, device=self._device)
        """For each slot: the token to read, its position, and the last position that the slot may reach."""
        self._clock = count(1)
        self._freed_at = [0] * cache.slots

    def step(self, waiting: deque[Answer], how_many: int) -> list[Answer]:
        """Takes on up to `how_many` waiting answers, adds a burst of tokens to all, and returns them."""
        self._release_finished()
        arriving = [waiting.popleft() for _ in range(min(how_many, self._cache.slots - len(self.answers)))]
        arriving = [answer for answer in arriving if not answer.is_finished]
        answers = self.answers + arriving
        if not answers:
            return []
        is_stepwise = self._device.type == "cpu" or any(each.sampling.grammar for each in answers)
        steps = 1 if is_stepwise else min(LONGEST_BURST, max(map(_tokens_left, answers)))
        self._make_room(answers, steps)
        self._prefill([self._admit(answer) for answer in arriving])
        self._decode(steps)
        return answers

    def _release_finished(self) -> None:
        """Frees the slots of finished answers, and moves the last ones up into them."""
        for slot in reversed(range(len(self.answers))):
            if self.answers[slot].is_finished:
                last = len(self.answers) - 1
                self._swap(slot, last)
                self._freed_at[last] = next(self._clock)
                self.answers[slot] = self.answers[last]
                self.answers.pop()

    def _swap(self, slot: int, other: int) -> None:
        self._cache.swap(slot, other)
        self._freed_at[slot], self._freed_at[other] = self._freed_at[other], self._freed_at[slot]

    def _make_room(self, answers: list[Answer], steps: int) -> None:
        """Grows the cache if need be. It doubles, so that an answer that may be long costs only what it has used."""
        needed = max(_length(each) + min(steps, _tokens_left(each)) for each in answers)
        if needed >= self._cache.capacity:
            most = max(len(each.request.prompt) + each.room for each in answers)
            if self._graphs:
                self._graphs.clear()
            self._cache.grow(min(most, max(needed + SHORTEST_GRAPH // 2, 2 * self._cache.capacity)))

    def _admit(self, answer: Answer) -> int:
        """Gives an answer the free slot that its prompt continues, or else the one that has been free the longest."""
        slot = len(self.answers)
        free = range(slot, self._cache.slots)
        shared = self._cache.shared_lengths(answer.request.prompt)
        continued = [each for each in free if 0 < shared[each] == self._cache.length(each)]
        best = max(continued, key=shared.__getitem__) if continued else min(free, key=self._freed_at.__getitem__)
        self._swap(slot, best)
        self.answers.append(answer)
        return slot

    def _prefill(self, slots: list[int]) -> None:
        """Reads these slots' prompts, up to their last token. What several begin with is computed once, and copied."""
        while slots:
            reading: dict[int, list[int]] = {}
            later = []
            for slot in slots:
                tokens = self.answers[slot].request.prompt[:-1]
                held = self._cache.take_beginning(slot, tokens)
                coming = max((_shared_length(tokens, other) for other in reading.values()), default=0)
                if coming > held and coming >= min(len(tokens), held + WORTH_SHARING):
                    later.append(slot)
                elif held < len(tokens):
                    reading[slot] = tokens
            self._read(reading)
            slots = later

    def _read(self, wanted: dict[int, list[int]]) -> None:
        """Makes each slot hold these tokens, in passes over pieces of like length."""
        budget = PREFILL_TOKENS[self._device.type]
        while missing := {
            slot: min(budget, left)
            for slot, tokens in wanted.items()
            if (left := len(tokens) - self._cache.length(slot))
        }:
            order = sorted(missing, key=lambda slot: -missing[slot])
            width = missing[order[0]]
            chosen = order[: budget // width]
            while width * len(chosen) > MOST_PADDING * sum(map(missing.__getitem__, chosen)) + WORTH_SHARING:
                chosen.pop()
            self._read_pieces({slot: wanted[slot][: self._cache.length(slot) + width] for slot in chosen}, width)

    def _read_pieces(self, wanted: dict[int, list[int]], width: int) -> None:
        inputs = np.zeros((3, len(wanted), width), np.int64)
        inputs[2] = self._cache.capacity - 1
        for row, (slot, tokens) in enumerate(wanted.items()):
            start = self._cache.length(slot)
            inputs[0, row, : len(tokens) - start] = tokens[start:]
            inputs[1:, row, : len(tokens) - start] = range(start, len(tokens))
            self._cache.record(slot, tokens)
        ids, positions, written_at = upload(inputs, self._device)
        slots = upload(np.array(list(wanted))[:, None], self._device)
        length = aligned(max(map(len, wanted.values())))
        SlotPass(self._cache, slots, written_at, length, is_decoding=False).logits(self._model, ids, positions)

    def _decode(self, steps: int) -> None:
        answers = self.answers
        cache = self._cache
        state = np.zeros(self._state.shape, np.int64)
        for slot in range(cache.slots):  # A free slot that a graph computes writes just behind what it holds.
            state[1:, slot] = cache.length(slot)
        for slot, answer in enumerate(answers):
            state[0, slot] = (answer.completion.tokens or answer.request.prompt)[-1]
            state[2, slot] += min(steps, _tokens_left(answer))
        self._state.copy_(upload(state, self._device))
        features = self._sampler.load(answers, steps)

        rows, length = self._size(int(state[2, : len(answers)].max()))
        step = partial(self._decoding_step, rows, length, features)
        for _ in range(steps):
            if self._graphs:
                self._graphs.run((rows, length, features), step)
            else:
                step()
        self._sampler.read(answers, steps)
        for slot, answer in enumerate(answers):
            cache.record(slot, (answer.request.prompt + answer.completion.tokens)[:-1])

    def _size(self, longest: int) -> tuple[int, int]:
        """Returns the slots and the positions that a step covers. Graphs come in few sizes, since each is captured."""
        rows = len(self.answers)
        if not self._graphs:
            return rows, aligned(longest)
        covered = self._cache.slots
        while covered // 4 >= rows:
            covered //= 4
        return covered, min(self._cache.capacity, max(SHORTEST_GRAPH, 2 ** (longest - 1).bit_length()))

    def _decoding_step(self, rows: int, length: int, features: Features) -> None:
        """Adds one token to each of the first slots, without a word from the host."""
        tokens, positions, last_positions = self._state[:, :rows]
        one_pass = SlotPass(self._cache, self._slots[:rows], positions, length, is_decoding=True)
        chosen = self._sampler.choose(one_pass.logits(self._model, tokens, positions), features)
        tokens.copy_(chosen)
        torch.minimum(positions + 1, last_positions, out=positions)


def _length(answer: Answer) -> int:
    return len(answer.request.prompt) + len(answer.completion.tokens)


def _tokens_left(answer: Answer) -> int:
    return answer.room - len(answer.completion.tokens)


def _shared_length(tokens: list[int], others: list[int]) -> int:
    return len(commonprefix([tokens, others]))  # noqa: RUF071 - these are no paths
