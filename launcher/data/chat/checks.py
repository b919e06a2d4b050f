"""Holds rendered text against the messages that it was made from."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ftlaunch.data.chat.messages import Message, Tools
from ftlaunch.data.chat.parts import IMAGE
from ftlaunch.data.rows import BadRow

TEMPLATE_FIX = "give another template with tokenizer.chat_template"
_WORD = re.compile(r"\w+")
_COMPARED = 2000  # Each word that is missing costs a search of the whole text.
_THINK = re.compile("</?think>")


def holds(text: str, part: str, share: float = 1.0) -> bool:
    """Whether `text` has `part`, or this share of its words in order: templates trim, quote and escape."""
    if part in text:
        return True
    words = _WORD.findall(part)
    if not words:
        return part.strip() in text or any(
            json.dumps(part.strip(), ensure_ascii=each)[1:-1] in text for each in (False, True)
        )
    at = 0
    spare = len(words) * (1 - share)
    for word in words:
        if (found := text.find(word, at)) < 0:
            found = text.find(word := json.dumps(word)[1:-1], at)
        if found >= 0:
            at = found + len(word)
        elif (spare := spare - 1) < 0:
            return False
    return True


def holds_content(text: str, message: Message) -> bool:
    content = message["content"]
    return content in text or all(holds(text, part) for part in _THINK.split(content))


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif not isinstance(value, bool | None):  # Those are spelled as JSON or as Python does.
        yield str(value)


def _holds_calls(text: str, message: Message) -> bool:
    functions = (call["function"] for call in message["tool_calls"])
    return all(holds(text, part) for each in functions for part in (each["name"], *_leaves(each["arguments"])))


def missing_from(text: str, message: Message) -> str | None:
    """What an assistant's message has that `text` lacks."""
    if not holds_content(text, message):
        return "an answer"
    if "reasoning_content" in message and not holds(text, message["reasoning_content"]):
        return "reasoning"
    return "a tool call" if "tool_calls" in message and not _holds_calls(text, message) else None


def check_learned(text: str, message: Message) -> None:
    if missing := missing_from(text, message):
        several = missing == "a tool call" and len(message["tool_calls"]) > 1
        fix = f"give each call a turn of its own, or {TEMPLATE_FIX}" if several else TEMPLATE_FIX
        raise BadRow(f"has {missing} that the chat template leaves out or changes", fix)


def check_shown(text: str, messages: list[Message]) -> None:
    """Checks that none of these messages, which are not learned, has vanished from `text`."""
    for message in messages:
        content = message["content"].replace(IMAGE, " ")
        if "tool_calls" in message:
            # Templates drop the reasoning of earlier turns on purpose, and some count text beside a call as that.
            is_shown = _holds_calls(text, message)
        else:
            is_shown = content in text or holds(text, content.rpartition("</think>")[2][:_COMPARED], share=0.5)
        if not is_shown:
            what = "tool call" if "tool_calls" in message else f"{message['role']} message"
            raise BadRow(f"has a{'n' * (what[0] == 'a')} {what} that the chat template leaves out", TEMPLATE_FIX)


def check_tools(text: str, tools: Tools) -> None:
    functions = (tool["function"] for tool in tools or ())
    if not all(holds(text, str(each.get("name", ""))) for each in functions if isinstance(each, dict)):
        raise BadRow("has a tool that the chat template leaves out", TEMPLATE_FIX)
