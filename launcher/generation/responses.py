"""Reads reasoning and tool calls out of an answer, with a transformers `response_template` that is proven to fit."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import parse_response

from ftlaunch.data.chat.messages import Conversation
from ftlaunch.data.chat.template import TOOL
from ftlaunch.data.encoder import Encoder
from ftlaunch.data.rows import BadRow
from ftlaunch.data.store import IGNORE_INDEX

ResponseTemplate = dict[str, Any]


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_calls(template: ResponseTemplate, text: str, tools: Any = None) -> list[Call] | None:
    """The calls in an answer; None if one is malformed."""
    try:
        functions = [
            call["function"] for call in parse_response(text, template, prefix="", tools=tools).get("tool_calls") or []
        ]
        given = [(each["name"], each["arguments"]) for each in functions]
        calls = [Call(name, json.loads(value) if isinstance(value, str) else value) for name, value in given]
    except (ValueError, KeyError, TypeError, RuntimeError):
        return None
    return calls if all(isinstance(name, str) and isinstance(value, dict) for name, value in calls) else None


def text_beside_calls(template: ResponseTemplate, text: str, tools: Any) -> str:
    """Returns what an answer whose calls are well formed says besides."""
    return str(parse_response(text, template, prefix="", tools=tools).get("content") or "")


def response_template(encoder: Encoder, end_ids: list[int]) -> tuple[ResponseTemplate, bool]:
    """Returns a template for a run's answers, and whether it reads a call as training writes one."""
    tokenizer = encoder.tokens.tokenizer
    opening, closing = encoder.template.thought_marks if encoder.template else ("<think>", "</think>")
    tagged = _tagged(opening.strip(), closing.strip(), [tokenizer.decode([token]) for token in end_ids])
    call = Call("TOOLMARK", {"key": "a value"})
    if written := tokenizer.decode(written_call(encoder, call)):
        for template in _candidates(tokenizer, tagged):
            if read_calls(template, written) == [call]:
                return template, True
    del tagged["fields"]["tool_calls"]
    return tagged, False


def written_call(encoder: Encoder, call: Call) -> list[int]:
    """Returns the tokens that training would teach for this call; none if the chat template has no form for it."""
    encoder = copy.copy(encoder)
    answer = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": call._asdict()}]}
    encoder.kind = "responses"
    encoder.train_on = "last"
    try:
        draft = encoder.draft(Conversation([{"role": "user", "content": "Look it up."}], answer, tools=[TOOL]))
    except BadRow:
        return []
    (encoded,) = encoder.encode([draft])
    if isinstance(encoded, BadRow):
        return []
    return [token for token in encoded.examples[0].labels if token != IGNORE_INDEX]


def _candidates(tokenizer: Any, tagged: ResponseTemplate) -> Iterator[ResponseTemplate]:
    if own := getattr(tokenizer, "response_template", None):
        yield own
    yield tagged
    from trl.chat_template_utils import add_response_schema  # It is slow to import.

    with suppress(ValueError):
        yield add_response_schema(copy.copy(tokenizer)).response_template


def _tagged(thought_opening: str, thought_closing: str, ends: list[str]) -> ResponseTemplate:
    """JSON in `<tool_call>` tags: the form of many models, and ours for a chat template that has none."""
    return {
        "defaults": {"role": "assistant"},
        # Of the prompt, only a thought that it has opened belongs to the answer.
        "start_anchor_pattern": rf"\A.*?(?=(?:{re.escape(thought_opening)}\s*)?\Z)",
        "fields": {
            "reasoning_content": {"open": thought_opening, "close": thought_closing},
            "tool_calls": {
                "open_pattern": r"\s*<tool_call>",
                "close": "</tool_call>",
                "content": "json",
                "repeats": True,
                "transform": {"type": "function", "function": "{content}"},
            },
            "content": {"close": ends},
        },
    }
