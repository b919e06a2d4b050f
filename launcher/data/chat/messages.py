"""Reads conversations of any known format into turns of typed parts, and those into what chat templates take."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ftlaunch.data.chat.keys import FLAGS, check_keys, first_of, is_learned, snake_keys
from ftlaunch.data.chat.parts import (
    IMAGE,
    KINDS,
    Image,
    Part,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    read_calls,
    read_parts,
    read_result,
)
from ftlaunch.data.rows import MAX_MESSAGES, BadRow, as_text, structured

Message = dict[str, Any]
"""A message as chat templates take it. One with `"weight": 0` is never learned.

Its text has `IMAGE` for each image. Their sources are under "images", until `place_images` collects them."""
Tools = list[dict[str, Any]] | None

_CALLERS = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALLERS], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython", "tool_response", "function_response"], "tool"),
}
_SPEAKER_KEYS = ("role", "from", "speaker", "author", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")
_KNOWN_KEYS = {*_SPEAKER_KEYS, *_CONTENT_KEYS, *FLAGS, "name", "tool_call_id", "id", "status", "timestamp", "metadata"}
_KNOWN_KEYS |= {"response_metadata", "usage_metadata", "usage", "example", "artifact", "annotations", "cache_control"}
_KNOWN_KEYS |= {"model", "stop_reason", "finish_reason", "call_id", "tool_use_id", "is_error"}
_ASSISTANT_KEYS = {*_KNOWN_KEYS, *_REASONING_KEYS, "tool_calls", "function_call", "refusal"}
_TRANSCRIPT_TURN = re.compile(r"\n\n(Human|Assistant): ?")
_WRITTEN_SPEAKER = re.compile(rf"""["'](role|from|type)["']\s*:\s*["']({"|".join(_ROLES)})["']|["']role["']""", re.I)
_WRITTEN_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value|parts)["']""")
_WRITTEN_CALL = re.compile(r"\s*(<think>.*?</think>\s*)?(?:<tool_call>(.*)</tool_call>\s*|(.*))", re.DOTALL)


@dataclass(slots=True)
class Conversation:
    """One row, whatever its shape was. Raw text has only `text`."""

    history: list[Message] = field(default_factory=list)
    answer: Message | None = None
    rejected: Message | None = None
    tools: Tools = None
    text: str | None = None
    remarks: set[str] = field(default_factory=set)
    """Keys of `tally.REMARKS`."""
    images: list[str | bytes] = field(default_factory=list)
    """The source of each `IMAGE` in `history`."""
    desirable: bool | None = None
    """The verdict on an answer that is not one of a pair."""
    margin: float | None = None
    """By how much a reward model should score the chosen answer above the rejected one."""
    tokens: tuple[list[int], list[int]] | None = None
    """Beside an empty `text`, the ids and labels of a row that is tokenized already."""
    segments: list[tuple[str, bool]] | None = None
    """The parts of `text`, and whether each is learned."""


@dataclass(slots=True)
class Turn:
    role: str
    parts: list[Part]
    is_learned: bool | None = None
    name: str = ""

    def message(self) -> Message:
        shown = [part for part in self.parts if isinstance(part, Text | ToolResult | Image)]
        text = "".join(IMAGE if isinstance(part, Image) else part.text for part in shown)
        message: Message = {"role": self.role, "content": text}
        if self.name:
            message["name"] = self.name
        for part in self.parts:
            if isinstance(part, ToolResult) and part.call_id:
                message["tool_call_id"] = part.call_id
            elif isinstance(part, Image):
                message.setdefault("images", []).append(part.source)
            elif isinstance(part, ToolCall):
                call = {"type": "function", "function": {"name": part.name, "arguments": part.arguments}}
                message.setdefault("tool_calls", []).append({"id": part.id, **call} if part.id else call)
        if reasoning := [part.text for part in self.parts if isinstance(part, Reasoning) and part.text]:
            message["reasoning_content"] = "\n\n".join(reasoning)
        if self.is_learned is False:
            message["weight"] = 0
        return message


def as_turns(value: Any) -> list[Any] | None:
    """The turns that a cell holds; None if it is ordinary text or data."""
    is_written = isinstance(value, str)
    if is_written and not (value.lstrip()[:1] in ("[", "{") and _WRITTEN_SPEAKER.search(value)):
        return None
    if isinstance(value := structured(value), str):
        if _WRITTEN_TURNS.match(value):
            raise BadRow("has a conversation that is neither JSON nor a Python list", "save the cells with json.dumps")
        return None
    if isinstance(value, dict):
        value = _unwrapped(value)
    turns = value if isinstance(value, list) else [value]
    if not turns or not isinstance(first := structured(turns[0]), dict):
        return None
    first = _flattened(first)
    has_content = bool(first.keys() & {*_CONTENT_KEYS, "tool_calls", "function_call"})
    # Under an unknown role it is still a conversation, which is then refused.
    is_message = {"role", "content"} <= first.keys()
    if turns is value:
        is_known = _speaker(first) in _ROLES and (len(turns) > 1 or not first.keys() & {"author", "speaker"})
        is_known &= first.keys() & _SPEAKER_KEYS != {"type"} or first["type"] in ("human", "ai", "system")
        return turns if is_message or (has_content and is_known) else None
    # One object may well be an answer in JSON, and it surely is where it is written out, unless the assistant says it.
    role = _ROLES.get(_speaker(first)) if first.keys() & {"role", "from"} or first.get("type") == "ai" else None
    is_turn = role == "assistant" or (not is_written and (is_message or (role is not None and "text" not in first)))
    return turns if has_content and is_turn else None


def _unwrapped(value: dict[str, Any]) -> Any:
    """The messages in a request, or the answer in an API's response."""
    for outer, inner in (("choices", "message"), ("candidates", "content")):
        found = value.get(outer)
        if isinstance(found, list) and found and isinstance(found[0], dict) and isinstance(found[0].get(inner), dict):
            return found[0][inner]
    found = first_of(value, ("messages", "message"))
    return found if isinstance(found, list | dict) and as_turns(found) else value


def transcript_turns(value: Any) -> list[Message] | None:
    """The turns of a "Human: ... Assistant: ..." transcript, as in Anthropic's preference data."""
    if not isinstance(value, str) or not value.lstrip().startswith("Human:"):
        return None
    parts = _TRANSCRIPT_TURN.split("\n\n" + value.lstrip())[1:]
    return [{"role": role, "content": text} for role, text in zip(parts[::2], parts[1::2], strict=True)]


def read_messages(turns: Any, remarks: set[str] | None = None) -> list[Message]:
    """Reads a list of turns. What the user should hear about it is added to `remarks`."""
    turns = structured(turns)
    if not isinstance(turns, list) or not turns:
        raise BadRow("has no list of messages", 'write each as [{"role": "user", "content": "..."}, ...]')
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"has more than the limit of {MAX_MESSAGES:,} messages", "split them")
    messages: list[Message] = []
    for item in turns:
        for turn in _read_turns(structured(item), set() if remarks is None else remarks):
            message = turn.message()
            last = messages[-1] if messages else {}
            if turn.role == last.get("role") == "assistant" and message.get("weight") == last.get("weight"):
                _merge(last, message)
            elif turn.role != "system" or message["content"].strip():
                messages.append(message)
    for message in messages:
        if message["role"] != "tool" and not (message["content"].strip() or "tool_calls" in message):
            raise BadRow(f"has an empty {message['role']} message", "fill them in")
    if not messages:
        raise BadRow("has only empty messages", "fill them in")
    return messages


def _flattened(item: dict[str, Any]) -> dict[str, Any]:
    """A turn's fields, out of the envelopes that LangChain and ChatGPT's export put them in."""
    turn = snake_keys(item)
    if "lc" in turn and isinstance(turn.get("kwargs"), dict) and isinstance(turn.get("id"), list) and turn["id"]:
        turn = snake_keys(turn["kwargs"]) | {"type": as_text(turn["id"][-1]).partition("Message")[0].lower()}
    elif isinstance(turn.get("data"), dict) and "type" in turn:
        turn = snake_keys(turn.pop("data")) | turn
    if isinstance(turn.get("additional_kwargs"), dict):
        more = snake_keys(turn.pop("additional_kwargs"))
        turn |= {key: value for key, value in more.items() if turn.get(key) in (None, "", [])}
    if isinstance(content := turn.get("content"), dict) and content.keys() in ({"content_type", "parts"}, {"text"}):
        turn["parts"] = turn.pop("content").get("parts", [content])
    if isinstance(turn.get("label"), bool):  # Any other label describes the turn.
        turn["learn"] = turn.pop("label")
    return turn


def _speaker(item: Any) -> str:
    speaker = first_of(_flattened(item), _SPEAKER_KEYS) if isinstance(item, dict) else None
    return as_text(speaker.get("role") if isinstance(speaker, dict) else speaker).strip().lower()


def _is_exchange(turn: dict[str, Any]) -> bool:
    """Whether this is ms-swift's question and answer in one object."""
    return "assistant" in turn and bool(turn.keys() & {"human", "user"})


def _read_turns(item: Any, remarks: set[str]) -> Iterator[Turn]:
    if not isinstance(item, dict):
        raise BadRow("has a message that is not an object", 'write each as {"role": "user", "content": "..."}')
    turn = _flattened(item)
    speaker = as_text(turn["role"]).strip().lower() if "role" in turn else _speaker(turn)
    if not speaker and _is_exchange(turn):
        check_keys(turn, {"system", "human", "user", "assistant"}, remarks)
        for key in filter(turn.__contains__, ("system", "human", "user", "assistant")):
            yield Turn(_ROLES[key], read_parts(turn[key], remarks))
    elif speaker == turn.get("type") and KINDS.get(speaker) in ("reasoning", "call", "result"):
        # In OpenAI's Responses API, these parts stand between the messages.
        part = {key: value for key, value in turn.items() if key not in FLAGS}
        role = "tool" if KINDS[speaker] == "result" else "assistant"
        yield from _split(Turn(role, read_parts([part], remarks), is_learned(turn)))
    elif speaker not in _ROLES:
        raise BadRow("has a message with an unknown role", "use system, user, assistant or tool", f'"{speaker[:40]}"')
    else:
        role = _ROLES[speaker]
        learned = is_learned(turn)
        check_keys(turn, _ASSISTANT_KEYS if role == "assistant" else _KNOWN_KEYS, remarks)
        if learned and role != "assistant":
            remarks.add("flagged_prompt")
        yield from _split(Turn(role, _parts_of(turn, speaker, remarks), learned, as_text(turn.get("name"))))


def _parts_of(turn: dict[str, Any], speaker: str, remarks: set[str]) -> list[Part]:
    key = next((key for key in _CONTENT_KEYS if turn.get(key) not in (None, "", [])), "")
    content = turn.get(key)
    if _ROLES[speaker] == "tool":
        items = content if isinstance(content, list) else []
        if key == "parts" or any(
            isinstance(each, dict) and KINDS.get(str(each.get("type"))) == "result" for each in items
        ):
            return read_parts(content, remarks, only_parts=True)
        return [read_result({name: turn[name] for name in turn if name != "id"} | {"content": content}, remarks)]
    parts: list[Part]
    if speaker in _CALLERS:
        # LLaMA-Factory lets a thought come before the call.
        written = _WRITTEN_CALL.fullmatch(content) if isinstance(content, str) else None
        parts = [Text(written[1].rstrip())] if written and written[1] else []
        parts += read_calls(written[2] or written[3] if written else content, remarks)
    else:
        parts = read_parts(content if key else turn.get("refusal"), remarks, only_parts=key == "parts")
    # LangChain lists calls and reasoning both in the content and beside it.
    calls = turn.get("tool_calls") or turn.get("function_call")
    if calls and structured(calls):
        listed = read_calls(calls, remarks)
        parts += [call for call in listed if call not in parts]
    reasoning = next(filter(None, map(turn.get, _REASONING_KEYS)), None)
    if reasoning and not any(isinstance(part, Reasoning) for part in parts):
        parts += read_parts([{"type": "reasoning", "text": reasoning}], remarks)
    return parts


def _split(turn: Turn) -> Iterator[Turn]:
    """Gives each tool result a turn of its own. Anthropic, Gemini and Bedrock put them in the user's."""
    if turn.role != "assistant" and any(isinstance(part, Reasoning | ToolCall) for part in turn.parts):
        raise BadRow("has reasoning or a tool call in a message that is not the assistant's")
    if turn.role != "user" and any(isinstance(part, Image) for part in turn.parts):
        raise BadRow("has an image in a message that is not the user's", "move it to a user's message")
    results = [part for part in turn.parts if isinstance(part, ToolResult)]
    if results and turn.role == "assistant":
        raise BadRow("has a tool's result in the assistant's message", "give the result a message of its own")
    for result in results:
        yield Turn("tool", [result], turn.is_learned, result.name)
    rest: list[Part] = [part for part in turn.parts if not isinstance(part, ToolResult)]
    if not results or any(not isinstance(part, Text) or part.text.strip() for part in rest):
        yield Turn(turn.role, rest, turn.is_learned, turn.name)


def _merge(first: Message, second: Message) -> None:
    """Makes one turn of two assistant messages in a row, since nothing would prompt the second."""
    for key in ("content", "reasoning_content"):
        if second.get(key):
            first[key] = "\n\n".join(filter(None, [first.get(key), second[key]]))
    if "tool_calls" in second:
        first["tool_calls"] = first.get("tool_calls", []) + second["tool_calls"]
