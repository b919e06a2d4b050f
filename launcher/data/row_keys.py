"""Hashes of what rows say, by which they are held out, and recognized in other files and later stages."""

import json
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from ftlaunch.data.chat.messages import Conversation, Message
from ftlaunch.data.rows import BadRow

Keys = NDArray[np.uint64]
KEYS_PER_ROW = 3
TRAINED_FILE = "trained.keys"
HELD_OUT_FILE = "held_out.keys"


def text_key(text: str, seed: int = 0) -> int:
    """Hashes text without its case and spacing, since rows that differ only in those are duplicates to a model.

    Stored runs hold these hashes, so never change them. 0 is no row's key.
    """
    return xxhash.xxh3_64_intdigest(" ".join(text.casefold().split()).encode(), seed) or 1


def keys_of(conversation: Conversation) -> tuple[int, int, int]:
    """Hashes a row's opening (its messages before any answer), its whole prompt, and all of it."""
    if conversation.tokens:
        key = xxhash.xxh3_64_intdigest(array("I", conversation.tokens[0]).tobytes()) or 1
        return key, key, key
    history = list(map(_text, conversation.history)) if conversation.text is None else [conversation.text]
    roles = [message["role"] for message in conversation.history]
    first_answer = roles.index("assistant", roles.index("user")) if _has_exchange(roles) else len(history)
    rest = [_text(answer) for answer in (conversation.answer, conversation.rejected) if answer]
    if conversation.tools:
        rest.append(json.dumps(conversation.tools, ensure_ascii=False))
    try:
        images = 0
        for source in conversation.images:
            images = xxhash.xxh3_64_intdigest(source if isinstance(source, bytes) else source.encode(), images)
        prompt = text_key(" ".join(history), images)
        opening = prompt if first_answer == len(history) else text_key(" ".join(history[:first_answer]), images)
        return opening, prompt, text_key("\0".join(rest), prompt)
    except UnicodeEncodeError:
        raise BadRow("has bytes that are not valid text", "save the file as UTF-8 or set data.encoding") from None


def characters_in(conversation: Conversation) -> int:
    messages = filter(None, (*conversation.history, conversation.answer, conversation.rejected))
    tools = json.dumps(conversation.tools, ensure_ascii=False) if conversation.tools else ""
    return len(conversation.text or "") + sum(len(_text(message)) for message in messages) + len(tools)


def _has_exchange(roles: list[str]) -> bool:
    return "user" in roles and "assistant" in roles[roles.index("user") :]


def _text(message: Message) -> str:
    is_plain = message.keys() <= {"role", "content", "weight"}
    return str(message["content"]) if is_plain else json.dumps(message, ensure_ascii=False)


def _no_keys() -> Keys:
    return np.empty(0, np.uint64)


@dataclass(frozen=True)
class KnownRows:
    """The keys of the rows that a model has met, in all stages of its making."""

    trained: Keys = field(default_factory=_no_keys)
    held_out: Keys = field(default_factory=_no_keys)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            return cls(np.fromfile(folder / TRAINED_FILE, "<u8"), np.fromfile(folder / HELD_OUT_FILE, "<u8"))
        except OSError:
            return None

    def write(self, folder: Path) -> None:
        self.trained.astype("<u8").tofile(folder / TRAINED_FILE)
        self.held_out.astype("<u8").tofile(folder / HELD_OUT_FILE)

    def joined(self, other: "KnownRows") -> "KnownRows":
        return KnownRows(np.union1d(self.trained, other.trained), np.union1d(self.held_out, other.held_out))

    def digest(self) -> list[str]:
        return [xxhash.xxh3_128_hexdigest(keys.tobytes()) for keys in (self.trained, self.held_out)]
