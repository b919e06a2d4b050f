"""Brings OpenAI and ShareGPT conversations into the one form that chat templates take."""

import ast
import json
import re
from dataclasses import dataclass, field
from typing import Any

from ftlaunch.data.rows import MAX_MESSAGES, TOO_DEEP, BadRow, as_text, too_deep

Message = dict[str, Any]
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")


@dataclass(slots=True)
class Conversation:
    """One row, whatever its shape was. Raw text has only `text`."""

    history: list[Message] = field(default_factory=list)
    answer: Message | None = None
    rejected: Message | None = None
    tools: list[dict[str, Any]] | None = None
    text: str | None = None


def structured(value: Any) -> Any:
    """A list or object, also where a CSV cell holds it as JSON or as Python's `repr`. Anything else is unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            if too_deep(parsed):
                raise BadRow(TOO_DEEP)
            return parsed
    return value


def as_turns(value: Any) -> list[Any] | None:
    """The turns that a cell holds; None if it is ordinary text or data."""
    if isinstance(value, str):
        if not re.match(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']""", value):
            return None
        value = structured(value)
    turns = value if isinstance(value, list) else [value]
    first = structured(turns[0]) if turns else None
    if isinstance(first, dict) and {"role", "from"} & set(first) and {"content", "value", "tool_calls"} & set(first):
        return turns
    return None


def transcript_turns(value: Any) -> list[Message] | None:
    """The turns of a "Human: ... Assistant: ..." transcript, as in Anthropic's preference data."""
    if not isinstance(value, str) or not value.lstrip().startswith("Human:"):
        return None
    parts = _TRANSCRIPT_TURN.split("\n\n" + value.lstrip())[1:]
    return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def read_messages(turns: Any) -> list[Message]:
    turns = structured(turns)
    if not isinstance(turns, list) or not turns:
        raise BadRow("has no list of messages", 'write each as [{"role": "user", "content": "..."}, ...]')
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"has more than the limit of {MAX_MESSAGES:,} messages", "split them")
    messages: list[Message] = []
    for turn in turns:
        message = _message(structured(turn))
        if message["role"] == "assistant" and messages and messages[-1]["role"] == "assistant":
            _merge(messages[-1], message)
        elif message["role"] != "system" or message["content"].strip():
            messages.append(message)
    return messages


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRow("has a message that is not an object", 'write each as {"role": "user", "content": "..."}')
    turn = {str(key).strip().lower(): value for key, value in turn.items() if value is not None}
    speaker = as_text(turn.get("role", turn.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise BadRow("has a message with an unknown role", "use system, user, assistant or tool", f'"{speaker[:40]}"')
    content = turn.get("content", turn.get("value", turn.get("text")))
    message: Message = {"role": _ROLES[speaker], "content": _content(content)}
    message |= {key: as_text(turn[key]) for key in ("name", "tool_call_id") if turn.get(key)}
    if message["role"] != "assistant":
        if message["role"] == "user" and not message["content"].strip():
            raise BadRow("has an empty user message", "fill them in")
        return message

    calls = turn.get("tool_calls") or turn.get("function_call")
    if speaker in ("function_call", "tool_call"):
        calls, message["content"] = content, ""
    if calls:
        calls = structured(calls)
        message["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif not message["content"].strip():
        raise BadRow("has an empty assistant message", "fill them in")
    if reasoning := turn.get("reasoning_content") or turn.get("thinking") or turn.get("reasoning"):
        message["reasoning_content"] = as_text(reasoning)
    if turn.get("weight") == 0:
        message["weight"] = 0
    return message


def _content(content: Any) -> str:
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise BadRow("has an image or another part that is not text", "keep only the text")
        return "".join(part["text"] for part in content)
    return as_text(content)


def _tool_call(call: Any) -> dict[str, Any]:
    call = structured(call)
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("has a tool call without a name", 'write each as {"name": "...", "arguments": {...}}')
    arguments = structured(function.get("arguments") or function.get("parameters") or {})
    if not isinstance(arguments, dict):
        raise BadRow("has a tool call whose arguments are not a JSON object")
    identity = {"id": as_text(call["id"])} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _merge(first: Message, second: Message) -> None:
    """Two assistant messages in a row are one turn: nothing would prompt the second."""
    for key in ("content", "reasoning_content"):
        if second.get(key):
            first[key] = "\n\n".join(filter(None, [first.get(key), second[key]]))
    if "tool_calls" in second:
        first["tool_calls"] = first.get("tool_calls", []) + second["tool_calls"]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    value = structured(value)
    if not value:
        return None
    tools = [structured(tool) for tool in (value if isinstance(value, list) else [value])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow("has tools that are not a list of JSON objects")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
