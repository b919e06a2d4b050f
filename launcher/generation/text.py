"""An answer's tokens as text."""

from collections.abc import Sequence
from typing import Any

from ftlaunch.model.vocabulary import Vocabulary


def to_text(tokenizer: Any, vocabulary: Vocabulary, ids: Sequence[int]) -> str:
    """Decodes an answer. Added tokens such as `<think>` stay visible; the end token does not."""
    return str(tokenizer.decode([token for token in ids if token not in vocabulary.end_ids]))
