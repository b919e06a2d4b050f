"""Fits an example into the length limit, giving up the prompt's tokens before the answer's."""

from ftlaunch.data.store import IGNORE_INDEX


def prompt_room(prompt: int, answer: int, limit: int) -> int:
    """How many of the prompt's tokens to keep. The answer gets the rest, which is at least one."""
    least = min(prompt, max(1, min(limit // 8, 32)))
    if least + answer <= limit:
        return min(prompt, limit - answer)
    # The answer is cut in any case, and its start is worth little without the question.
    return min(prompt, limit // 2)


def cut_middle(ids: list[int], labels: list[int], keep: int, learns_all: bool = False) -> tuple[list[int], list[int]]:
    """Keeps both ends: the start has the instructions, and the end the question and the cue to answer."""
    if len(ids) <= keep:
        return ids, labels
    head = keep // 3
    tail = len(ids) - (keep - head)
    # An earlier answer that lost its start is no longer learned.
    whole = next((at for at in range(tail, len(ids)) if learns_all or labels[at] == IGNORE_INDEX), len(ids))
    return ids[:head] + ids[tail:], labels[:head] + [IGNORE_INDEX] * (whole - tail) + labels[whole:]


def windows(ids: list[int], limit: int) -> list[list[int]]:
    """Raw text in parts that overlap by one token, since a sequence's first token is never predicted."""
    return [ids[at : at + limit] for at in range(0, len(ids) - 1, limit - 1)]
