"""Reads a message's content into typed parts, from the spellings of the chat APIs and training tools."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ftlaunch.data.chat.keys import check_keys, first_of, snake_keys
from ftlaunch.data.rows import BadRow, as_text, structured


@dataclass(frozen=True, slots=True)
class Text:
    text: str


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""


@dataclass(frozen=True, slots=True)
class ToolResult:
    text: str
    name: str = ""
    call_id: str = ""


@dataclass(frozen=True, slots=True)
class Image:
    source: str | bytes | None
    """A path, an address or the file's bytes; None for the next image in the row's column of images."""


Part = Text | Reasoning | ToolCall | ToolResult | Image
IMAGE = "\ufdd2"
"""A noncharacter that stands for an image in a message's text."""

# A part's `type`, or in Gemini's and Bedrock's parts, which have none, its key.
KINDS = {
    **dict.fromkeys(["text", "input_text", "output_text", "refusal"], "text"),
    **dict.fromkeys(["thinking", "reasoning", "reasoning_content", "reasoning_text", "summary_text"], "reasoning"),
    **dict.fromkeys(["tool_use", "tool_call", "function_call"], "call"),
    **dict.fromkeys(["tool_result", "tool_response", "function_response", "function_call_output"], "result"),
    **dict.fromkeys(["cache_point", "redacted_thinking"], "nothing"),
    **dict.fromkeys(["image", "image_url", "input_image"], "image"),
    **dict.fromkeys(["inline_data", "file_data", "document", "file"], "media"),
    **dict.fromkeys(["input_file", "audio", "audio_url", "input_audio", "video", "video_url"], "media"),
}
_TEXT_KEYS = ("text", "value", "content", "refusal")
_REASONING_KEYS = ("thinking", "reasoning", "reasoning_content", "reasoning_text", *_TEXT_KEYS, "summary")
_ARGUMENT_KEYS = ("arguments", "args", "parameters", "input", "params")
_ID_KEYS = ("call_id", "tool_call_id", "tool_use_id", "id")
_RESULT_KEYS = ("content", "response", "output", "value", "result")
_IMAGE_KEYS = ("bytes", "image", "image_url", "inline_data", "source", "url", "path", "base64", "data", "value")
_BOOKKEEPING = {"type", "id", "index", "status", "cache_control", "signature", "thought_signature", "thought"}
_BOOKKEEPING |= {"annotations", "citations", "logprobs", "encrypted_content", "extras", "caller"}


def _kind(part: Any) -> str | None:
    """What a part is; None for data that is no part of a known kind."""
    if not isinstance(part, dict):
        return None
    part = snake_keys(part)
    if "type" in part:
        return KINDS.get(as_text(part["type"]))
    names = part.keys() - _BOOKKEEPING
    name = names.pop() if len(names) == 1 else ""
    if name == "text":
        return (
            None if "id" in part or not isinstance(part[name], str) else "reasoning" if part.get("thought") else "text"
        )
    return KINDS.get(name) if isinstance(part.get(name), dict) else None


def holds_parts(value: Any) -> bool:
    """Whether a value is content in parts, as opposed to text or to data that is meant as JSON."""
    if isinstance(value, dict):
        return "type" in value and _has_text(value)
    if not isinstance(value, list) or not value:
        return False
    return any(map(_has_text, value)) or all(_kind(each) not in (None, "text") for each in value)


def _has_text(part: Any) -> bool:
    return _kind(part) == "text" and first_of(snake_keys(part), _TEXT_KEYS) is not None


def holds_only_text(value: Any) -> bool:
    """Whether a value is a list of text parts with no other keys, which no one would mean as JSON."""
    return isinstance(value, list) and all(_has_text(each) and len(each) <= 2 for each in value)


def read_parts(content: Any, remarks: set[str], *, only_parts: bool = False) -> list[Part]:
    """Reads a message's content. Unless it has `only_parts`, a list or object without any is text in JSON."""
    if isinstance(content, str):
        return [Text(content)]
    if content is None or content == []:
        return []
    items = content if isinstance(content, list) else [content]
    is_typed = isinstance(content, list) and all(isinstance(each, dict) and "type" in each for each in items)
    if only_parts or is_typed or holds_parts(content):
        return [part for item in items for part in _read_part(item, remarks)]
    return [Text(as_text(content))]


def content_of(value: Any) -> Any:
    """The content in one message, which is how Gemini gives its system instruction. Anything else is unchanged."""
    if isinstance(value, dict) and value.keys() <= {"role", "parts", "content"}:
        inner = first_of(value, ("parts", "content"))
        return inner if holds_parts(inner) or "role" in value else value
    return value


def read_text(value: Any, remarks: set[str]) -> str:
    """Reads a value that can only be text, such as a system message."""
    parts = read_parts(content, remarks) if holds_parts(content := content_of(value)) else [Text(as_text(content))]
    if any(isinstance(part, Image) for part in parts):
        raise BadRow("has an image where only text can be", "put it in a user's message")
    if not all(isinstance(part, Text) for part in parts):
        raise BadRow("has reasoning or a tool call where only text can be")
    return "".join(part.text for part in parts if isinstance(part, Text))


def _read_part(item: Any, remarks: set[str]) -> Iterator[Part]:
    if isinstance(item, str):
        yield Text(item)
        return
    kind = _kind(item)
    if kind == "image" or (kind == "media" and _is_inline_image(snake_keys(item).get("inline_data"))):
        yield Image(image_source(item))
        return
    if kind == "media":
        raise BadRow("has a part that is neither text nor an image", "remove it")
    if kind is None:
        name = item.get("type") or ", ".join(map(str, item)) if isinstance(item, dict) else item
        fix = "remove it; content that is meant as JSON has to be a string"
        raise BadRow("has a part of an unknown kind", fix, f'"{as_text(name)[:60]}"')
    part = snake_keys(item)
    inner = next((structured(value) for key, value in part.items() if KINDS.get(key) == kind), part)
    if kind == "call":
        yield from read_calls(part.get("value", inner), remarks)
    elif kind == "result":
        yield read_result(snake_keys(inner) if isinstance(inner, dict) else {"content": inner}, remarks)
    elif kind == "reasoning":
        yield Reasoning(_reasoning(part))
    elif kind == "text":
        check_keys(part, {*_BOOKKEEPING, *_TEXT_KEYS}, remarks)
        if (text := first_of(part, _TEXT_KEYS)) is None:
            raise BadRow("has a text part without text")
        yield Text(as_text(text))


def _is_inline_image(data: Any) -> bool:
    return isinstance(data, dict) and as_text(snake_keys(data).get("mime_type")).startswith("image/")


def image_source(value: Any) -> str | bytes | None:
    """The path, address or bytes in an image's part or cell, from inside the objects that APIs wrap them in."""
    if not isinstance(value, dict):
        if isinstance(value, str | bytes | None):
            return (value.strip() if isinstance(value, str) else value) or None
        raise BadRow("has an image that is neither a path nor a file's bytes", detail=as_text(value)[:40])
    part = snake_keys(value)
    key = next((key for key in _IMAGE_KEYS if part.get(key)), "")
    if key in ("base64", "data", "bytes") and isinstance(part[key], str) and not part[key].startswith("data:"):
        return f"data:;base64,{part[key]}"
    if not key and (others := part.keys() - {*_BOOKKEEPING, *_IMAGE_KEYS, "text", "detail", "format"}):
        raise BadRow("has an image under an unknown key", 'put its path under "image"', f'"{min(others)[:40]}"')
    return image_source(part.get(key))


def _reasoning(value: Any) -> str:
    """The text in a reasoning part, which Bedrock nests in objects and OpenAI in a list."""
    if isinstance(value, dict):
        return _reasoning(first_of(snake_keys(value), _REASONING_KEYS))
    return "\n\n".join(map(_reasoning, value)) if isinstance(value, list) else as_text(value)


def read_calls(value: Any, remarks: set[str]) -> list[ToolCall]:
    value = structured(value)
    return [_read_call(structured(call), remarks) for call in (value if isinstance(value, list) else [value])]


def _read_call(value: Any, remarks: set[str]) -> ToolCall:
    call = snake_keys(value) if isinstance(value, dict) else {}
    if isinstance(function := structured(call.get("function")), dict):
        call = {key: each for key, each in call.items() if key != "function"} | snake_keys(function)
    if not isinstance(call.get("name"), str):
        raise BadRow("has a tool call without a name", 'write each as {"name": "...", "arguments": {...}}')
    known = {*_BOOKKEEPING, *_ID_KEYS, *_ARGUMENT_KEYS, "name"}
    arguments = structured(next(filter(None, map(call.get, _ARGUMENT_KEYS)), {}))
    if not arguments and (others := [key for key in call if key not in known and call[key] not in ("", [], {})]):
        raise BadRow("has a tool call with an unknown key", 'put its arguments under "arguments"', f'"{others[0]}"')
    check_keys(call, known, remarks)
    if not isinstance(arguments, dict):
        raise BadRow("has a tool call whose arguments are not a JSON object")
    return ToolCall(call["name"], _plain_data(arguments), as_text(first_of(call, _ID_KEYS)))


def read_result(result: dict[str, Any], remarks: set[str]) -> ToolResult:
    """Reads a tool's message or result part. What a tool returns is often data, which is shown as JSON."""
    content = first_of(result, _RESULT_KEYS)
    if isinstance(content, list):  # Bedrock wraps data in a part.
        content = [{"text": as_text(each["json"])} if _has_only(each, "json") else each for each in content]
    is_content = isinstance(content, list) and all(_kind(each) in ("text", "image", "media") for each in content)
    text = read_text(content, remarks) if content and is_content else as_text(content)
    return ToolResult(text, as_text(result.get("name")), as_text(first_of(result, _ID_KEYS)))


def _has_only(value: Any, key: str) -> bool:
    return isinstance(value, dict) and list(value) == [key]


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    """Reads the tools that a row offers into OpenAI's form, which chat templates take."""
    value = structured(value)
    if not value:
        return None
    tools: list[dict[str, Any]] = []
    for tool in map(structured, value if isinstance(value, list) else [value]):
        if not isinstance(tool, dict):
            raise BadRow("has tools that are not a list of JSON objects")
        names = snake_keys(tool)
        if (inner := first_of(names, ("function_declarations", "tool_spec", "tools"))) is not None:
            tools += read_tools(inner) or []
        elif "function" in tool:
            tools.append(_plain_data(tool))
        else:
            function = {key: each for key, each in tool.items() if (key, each) != ("type", "function")}
            for key in function.keys() & {"input_schema", "inputSchema", "parametersJsonSchema"}:
                schema = function.pop(key)
                function["parameters"] = structured(schema["json"]) if _has_only(schema, "json") else schema
            tools.append({"type": "function", "function": _plain_data(function)})
    return tools


def _plain_data(value: dict[str, Any]) -> dict[str, Any]:
    """`value` with only JSON's types in it: Parquet also has dates and bytes."""
    try:
        return dict(json.loads(json.dumps(value, default=str)))
    except TypeError:
        raise BadRow("has a tool or a call that is not JSON") from None
