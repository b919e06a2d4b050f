"""Reads rows that say themselves what is learned: token ids with labels, or segments of text."""

from typing import Any

from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.rows import BadRow, structured
from ftlaunch.data.store import IGNORE_INDEX


def from_tokens(ids: Any, labels: Any) -> Conversation:
    """Without `labels`, every token is learned."""
    ids = structured(ids)
    labels = ids if labels is None else structured(labels)
    if not (isinstance(ids, list) and ids and all(type(each) is int and 0 <= each < 2**31 for each in ids)):
        raise BadRow("has token ids that are not a list of whole numbers from 0 on")
    if not isinstance(labels, list) or len(labels) != len(ids):
        raise BadRow("has another number of labels than of tokens")
    if any(label not in (token, IGNORE_INDEX) for token, label in zip(ids, labels, strict=True)):
        raise BadRow(f"has a label that is neither its token nor {IGNORE_INDEX}", "give the labels unshifted")
    return Conversation(text=" ".join(map(str, ids)), tokens=(ids, list(map(int, labels))))


def from_segments(cell: Any) -> Conversation:
    segments = structured(cell)
    if not (isinstance(segments, list) and segments and all(map(_is_segment, segments))):
        raise BadRow("has no list of segments", 'write each as {"label": true, "text": "..."}')
    parts = [(each["text"], each["label"]) for each in segments]
    return Conversation(text="".join(text for text, _ in parts), segments=parts)


def _is_segment(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("text"), str) and isinstance(value.get("label"), bool)
