"""Which examples make up step n: a pure function of the seed and n, whatever happened before."""

import math
from collections.abc import Sequence

import numpy as np

from ftlaunch.config.schema import Config
from ftlaunch.data.order import examples_at, order_for
from ftlaunch.data.summary import Order

SMALL_DATA = 1000
# Packed examples are padded inside attention alone, if at all, so they may overshoot the budget there.
PACKED_PADDING_ALLOWANCE = 1.5


def total_steps(config: Config, examples: int) -> int:
    epochs = config.train.epochs or (3 if examples < SMALL_DATA else 1)
    batches = math.ceil(epochs * math.ceil(examples / config.rows_per_batch))
    return config.train.max_steps or batches * config.workload.steps_per_batch


def steps_per_epoch(config: Config, examples: int) -> int:
    return math.ceil(examples / config.rows_per_batch) * config.workload.steps_per_batch


def steps_between_evaluations(config: Config, examples: int, steps: int) -> int | None:
    """Returns `train.eval_every` in steps, for a run of so many."""
    every = config.train.eval_every
    if every == "epoch":
        return steps_per_epoch(config, examples)
    if every is None:
        return None
    return max(1, math.ceil(round(every * steps, 6))) if every < 1 else int(every)


def rows_of_step(config: Config, examples: int, step: int, order: Order | None = None) -> list[int]:
    """The examples of a step, counted from 1. An epoch's last batch may be short; GRPO's runs on into the next.

    `order` is that of the run's record. Without it, it is the one that a new run would get.
    """
    order = order or order_for(examples)
    size = config.rows_per_batch
    seed = config.train.seed
    batch = (step - 1) // config.workload.steps_per_batch
    if config.workload.has_only_full_batches:
        places = (divmod(position, examples) for position in range(batch * size, (batch + 1) * size))
        return [examples_at(order, seed, epoch, examples, [place])[0] for epoch, place in places]
    epoch, place = divmod(batch, math.ceil(examples / size))
    return examples_at(order, seed, epoch, examples, range(examples)[place * size : (place + 1) * size])


def seed_of(*numbers: int) -> int:
    return int(np.random.SeedSequence(numbers).generate_state(1)[0])


def split_by_budget(
    lengths: Sequence[int], most_examples: int, most_tokens: int, packed: bool, pads: bool = True
) -> list[list[int]]:
    """Groups positions into micro-batches, longest first: memory runs out early, and little is padded."""
    most_padded = most_tokens * (PACKED_PADDING_ALLOWANCE if packed else 1) if pads else math.inf
    parts = _first_fit(lengths, most_examples, most_tokens, most_padded)
    if packed and len(parts) > 1:
        # As many passes of even size need less memory than full ones and a remainder.
        for budget in range(sum(lengths) // len(parts), most_tokens, max(1, most_tokens // 32)):
            even = _first_fit(lengths, most_examples, budget, most_padded)
            if len(even) <= len(parts):
                return even
    return parts


def _first_fit(lengths: Sequence[int], most_examples: int, most_tokens: int, most_padded: float) -> list[list[int]]:
    parts: list[list[int]] = []
    for position in sorted(range(len(lengths)), key=lambda each: -lengths[each]):
        for part in parts:
            tokens = lengths[position] + sum(lengths[member] for member in part)
            padded = lengths[part[0]] * (len(part) + 1)
            if len(part) < most_examples and tokens <= most_tokens and padded <= most_padded:
                part.append(position)
                break
        else:
            parts.append([position])
    return parts
