"""Reads rows that say themselves what is learned: token ids with labels, or segments of text."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.rows import BadRow, structured
from ftlaunch.data.store import IGNORE_INDEX

ATTENTION_MASK = "attention_mask"
LOSS_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
"""Columns that have 1 for each token that is learned."""


def from_tokens(ids: Any, labels: Any, attention_mask: Any = None, loss_masks: Sequence[Any] = ()) -> Conversation:
    """Without `labels` or masks, every token is learned. What `attention_mask` hides is padding, and dropped."""
    ids = structured(ids)
    if not (isinstance(ids, list) and ids and set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < 2**31):
        raise BadRow("has token ids that are not a list of whole numbers from 0 on")
    labels = ids if labels is None else _labels(structured(labels), ids)
    for mask in loss_masks:
        marks = _mask(mask, len(ids))
        labels = [label if mark else IGNORE_INDEX for label, mark in zip(labels, marks, strict=True)]
    if attention_mask is not None and not all(marks := _mask(attention_mask, len(ids))):
        if not any(marks):
            raise BadRow("has nothing but padding")
        ids = list(compress(ids, marks))
        labels = list(compress(labels, marks))
    return Conversation(text="", tokens=(ids, labels))


def _labels(labels: Any, ids: list[int]) -> list[int]:
    if labels == ids:
        return ids
    if not isinstance(labels, list) or len(labels) != len(ids):
        raise BadRow("has another number of labels than of tokens")
    if any(label not in (token, IGNORE_INDEX) for token, label in zip(ids, labels, strict=True)):
        raise BadRow(f"has a label that is neither its token nor {IGNORE_INDEX}", "give the labels unshifted")
    return list(map(int, labels))


def _mask(cell: Any, tokens: int) -> list[int]:
    mask = structured(cell)
    if not (isinstance(mask, list) and len(mask) == tokens == mask.count(1) + mask.count(0)):
        raise BadRow("has a mask that is not a 0 or a 1 for each token")
    return mask


def check_ids(ids: list[int], token_rows: int) -> None:
    if (highest := max(ids)) >= token_rows:
        problem = f"has a token id beyond the model's {token_rows:,} tokens"
        raise BadRow(problem, "tokenize them with the model's own tokenizer", f"{highest:,}")


def from_segments(cell: Any) -> Conversation:
    segments = structured(cell)
    if not (isinstance(segments, list) and segments and all(map(_is_segment, segments))):
        raise BadRow("has no list of segments", 'write each as {"label": true, "text": "..."}')
    parts = [(each["text"], each["label"]) for each in segments]
    return Conversation(text="".join(text for text, _ in parts), segments=parts)


def _is_segment(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("text"), str) and isinstance(value.get("label"), bool)
