"""Fits an example into the length limit, giving up the prompt's tokens before the answer's."""

from collections.abc import Collection

from ftlaunch.data.rows import BadRow
from ftlaunch.data.store import IGNORE_INDEX

LEAST_QUESTION = 16


def prompt_room(prompt: int, answer: int, limit: int) -> int:
    """How many of the prompt's tokens to keep. The answer gets the rest, which is at least one."""
    least = min(prompt, max(1, min(limit // 8, 32)))
    if least + answer <= limit:
        return min(prompt, limit - answer)
    # The answer is cut in any case, and its start is worth little without the question.
    return min(prompt, limit // 2)


def cut_middle(
    ids: list[int], labels: list[int], keep: int, learns_all: bool = False, spared: Collection[int] = ()
) -> tuple[list[int], list[int]]:
    """Keeps both ends: the start has the instructions, and the end the question and the cue to answer.

    The start that is kept reaches past the last of the `spared` tokens, which are those of images.
    """
    if len(ids) <= keep:
        return ids, labels
    head = max(keep // 3, *(at + 1 for at, token in enumerate(ids) if token in spared), 0) if spared else keep // 3
    if spared and head + LEAST_QUESTION > keep:
        fix = "raise data.max_length, or give images fewer tokens with tokenizer.processor_args"
        raise BadRow("is over the length limit, which would cut into an image", fix, f"{len(ids):,} tokens of prompt")
    tail = len(ids) - (keep - head)
    # An earlier answer that lost its start is no longer learned.
    whole = next((at for at in range(tail, len(ids)) if learns_all or labels[at] == IGNORE_INDEX), len(ids))
    return ids[:head] + ids[tail:], labels[:head] + [IGNORE_INDEX] * (whole - tail) + labels[whole:]


def windows(length: int, limit: int, *, overlaps: bool = True) -> list[slice]:
    """Returns the parts of a long text. They overlap by one token, since a sequence's first is never predicted."""
    return [slice(at, min(at + limit, length)) for at in range(0, length - 1, limit - overlaps)]


def cut_turns(lengths: list[int], limit: int) -> list[int]:
    """Returns how many tokens to keep of each question and answer, which alternate in `lengths`.

    Earlier turns come first. Of the one that reaches the limit, a part that takes less than half the room stays whole,
    and otherwise both are cut in proportion.
    """
    kept: list[int] = []
    for question, answer in zip(lengths[::2], lengths[1::2], strict=True):
        room = limit - sum(kept)
        if 2 * answer >= room:
            share = room - question if 2 * question < room else int(room * (answer / (question + answer)))
            answer = min(answer, share)
        kept += [min(question, room - answer), answer]
    return kept
