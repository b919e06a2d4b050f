"""Turns an answer's tokens, as they come, into pieces of text, reasoning and tool calls."""

import json
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from tokenizers.decoders import DecodeStream
from transformers.utils.chat_parsing import ResponseParser

from ftlaunch.generation.responses import ResponseTemplate

REASONING_FIELDS = ("reasoning_content", "thinking")
MALFORMED = (ValueError, RuntimeError, AttributeError, KeyError, TypeError)
"""What transformers' parser raises for an answer that does not fit its template."""


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str
    """A JSON object."""
    id: str = field(default_factory=lambda: f"call_{uuid.uuid4().hex}")


Piece = Text | Reasoning | ToolCall


class Reader(Protocol):
    def feed(self, token: int) -> list[Piece]:
        """Returns the pieces that this token completes."""

    def finish(self) -> list[Piece]:
        """Returns the pieces that were still held back."""


class PlainReader:
    """Reads tokens as text that continues `prompt`."""

    def __init__(self, tokenizer: Any, end_ids: Sequence[int], prompt: Sequence[int] = ()) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._end_ids = end_ids
        self._stream = DecodeStream(list(prompt), skip_special_tokens=False)

    def feed(self, token: int) -> list[Piece]:
        text = None if token in self._end_ids else self._stream.step(self._tokenizer, token)
        return [Text(text)] if text else []

    def finish(self) -> list[Piece]:
        return []


class ChatReader:
    """Reads tokens by a response template. From a malformed or unfinished call on, the answer is plain text."""

    def __init__(
        self,
        tokenizer: Any,
        end_ids: Sequence[int],
        template: ResponseTemplate,
        prompt: Sequence[int],
        tools: list[dict[str, Any]],
    ) -> None:
        self._parser = ResponseParser(template, prefix=list(prompt), tools=tools, tokenizer=tokenizer)
        self._plain = PlainReader(tokenizer, end_ids)
        self._unsent: list[int] = []
        self._has_failed = False

    def feed(self, token: int) -> list[Piece]:
        self._unsent.append(token)
        return self._read(token)

    def finish(self) -> list[Piece]:
        return self._read(None)

    def _read(self, token: int | None) -> list[Piece]:
        pieces: list[Piece] = []
        if not self._has_failed:
            try:
                events = self._parser.finalize()[1] if token is None else self._parser.feed([token])
                pieces = [piece for event in events if (piece := _piece_of(event))]
            except MALFORMED:
                self._has_failed = True
        if self._has_failed:
            pieces = [piece for unsent in self._unsent for piece in self._plain.feed(unsent)]
        if pieces or self._has_failed:
            self._unsent.clear()
        return pieces


def _piece_of(event: dict[str, Any]) -> Piece | None:
    """Translates an event of transformers' parser."""
    if event["type"] == "region_close" and event["field"] == "tool_calls":
        function = event["value"]["function"]
        arguments = function["arguments"]
        return ToolCall(str(function["name"]), arguments if isinstance(arguments, str) else json.dumps(arguments))
    if event["type"] != "region_chunk" or not event["text"]:
        return None
    if event["field"] in REASONING_FIELDS:
        return Reasoning(event["text"])
    return Text(event["text"]) if event["field"] == "content" else None


class StopFilter:
    """Lets text through up to the first stop sequence, and holds back what may turn out to begin one.

    With `strip`, it also drops the white space around the whole answer, as `ftlaunch generate` does.
    """

    def __init__(self, stops: Sequence[str], strip: bool) -> None:
        self._stops = stops
        self._strip = strip
        self._held = ""
        self._has_begun = False
        self.has_stopped = False

    def feed(self, text: str) -> str:
        """Returns the text that is now certain to belong to the answer."""
        if self.has_stopped:
            return ""
        text = self._held + text
        if self._strip and not self._has_begun:
            text = text.lstrip()
        starts = [text.find(stop) for stop in self._stops if stop in text]
        if starts:
            self.has_stopped = True
            self._held = ""
            return text[: min(starts)]
        certain = text[: self._undecided_from(text)]
        if self._strip:
            certain = certain.rstrip()
        self._held = text[len(certain) :]
        self._has_begun = self._has_begun or bool(certain)
        return certain

    def finish(self) -> str:
        """Returns what was held back, once the answer has ended."""
        return self._held.rstrip() if self._strip else self._held

    def _undecided_from(self, text: str) -> int:
        """Returns where the longest end of `text` begins that is also the beginning of a stop sequence."""
        longest = max(map(len, self._stops), default=0)
        for start in range(max(0, len(text) - longest), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
