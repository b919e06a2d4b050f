"""Renders a chat template, and finds out by trial what it can express and how it ends an answer."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ftlaunch.data.chat.messages import Message
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import refuse

Tools = list[dict[str, Any]] | None
THINKING = re.compile(r"\s*<think>(.*?)</think>\s*", re.DOTALL)
_USER: Message = {"role": "user", "content": "QUESTIONMARK"}
_ANSWER: Message = {"role": "assistant", "content": "ANSWERMARK"}
_FOLLOW_UP: Message = {"role": "user", "content": "FOLLOWUPMARK"}
_CALL = {"type": "function", "function": {"name": "CALLMARK", "arguments": {"key": "ARGUMENTMARK"}}}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
_TOOL = {"type": "function", "function": {"name": "TOOLMARK", "description": "A tool.", "parameters": _PARAMETERS}}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def read_template(setting: str) -> str:
    """`tokenizer.chat_template` is Jinja, or names a file of it."""
    if not setting or "{{" in setting or "{%" in setting:
        return setting
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as failure:
        message = f"tokenizer.chat_template is neither Jinja nor a readable file: {failure}"
        raise refuse("chat_template", message, "give the path of a UTF-8 .jinja file") from None


class ChatTemplate:
    """Raises `BadRow` where the template fails. `stop_ids` are the tokens at which the model is known to stop."""

    def __init__(self, tokenizer: Any, arguments: dict[str, Any], stop_ids: Iterable[int]) -> None:
        from transformers.utils.chat_template_utils import render_jinja_template

        # apply_chat_template calls this too, after work per call that costs more than a short row's rendering.
        self._render = render_jinja_template
        self._sources = {
            tools: tokenizer.get_chat_template(tools=[_TOOL] if tools else None) for tools in (False, True)
        }
        self._arguments = {**tokenizer.special_tokens_map, **arguments}
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        self.control = any_of(token for token in added if token.strip())
        self.stops: list[str] = tokenizer.convert_ids_to_tokens(list(stop_ids))
        self.adaptations: set[str] = set()
        """What rows needed that the template lacks, and that was therefore written out as text."""

        self._wants_parts = self._wants_json_arguments = False
        self._wants_parts = not self._shows([_USER, _ANSWER], "QUESTIONMARK", "ANSWERMARK")
        if not self._shows([_USER, _ANSWER], "QUESTIONMARK", "ANSWERMARK"):
            self._wants_parts = False
            self.render([_USER, _ANSWER])
            raise BadRow("is left out by the chat template", detail="it does not show the messages' content")
        self._has_system = self._shows([{"role": "system", "content": "SYSTEMMARK"}, _USER], "SYSTEMMARK")
        self._has_reasoning = self._shows([_USER, {**_ANSWER, "reasoning_content": "THOUGHTMARK"}], "THOUGHTMARK")
        self._has_tools = self._shows([_USER], "TOOLMARK", tools=[_TOOL])
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        exchange = _with_call_ids([_USER, call, {"role": "tool", "content": "RESULTMARK"}])
        marks = ("CALLMARK", "ARGUMENTMARK", "RESULTMARK")
        self._wants_json_arguments = not self._shows(exchange, *marks, tools=[_TOOL])
        self._has_calls = self._shows(exchange, *marks, tools=[_TOOL])
        self.end, self.closing = self._find_end(tokenizer.eos_token)

    def render(self, messages: list[Message], tools: Tools = None, *, prompt: bool = False) -> str:
        if self._wants_parts:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        if self._wants_json_arguments:
            messages = [_with_json_arguments(each) for each in messages]
        try:
            source = self._sources[bool(tools)]
            texts, _ = self._render(
                [messages], tools, chat_template=source, add_generation_prompt=prompt, **self._arguments
            )
        except Exception as failure:  # A template is a program, and can raise anything.
            fix = "correct them, or give another template with tokenizer.chat_template"
            raise BadRow("is refused by the chat template", fix, str(failure)[:200]) from None
        return str(texts[0])

    def sample(self) -> str:
        return self.render([_USER, _ANSWER]) + self.render([_USER], prompt=True)

    def _shows(self, messages: list[Message], *marks: str, tools: Tools = None) -> bool:
        try:
            text = self.render(messages, tools, prompt=messages[-1]["role"] != "assistant")
        except BadRow:
            return False
        return all(mark in text for mark in marks) and "'type': 'text'" not in text

    def _find_end(self, eos: str | None) -> tuple[str | None, str]:
        """The token that ends the last answer, and the text that ends an earlier one."""
        after = self.render([_USER, _ANSWER]).rpartition("ANSWERMARK")[2]
        try:
            between = self.render([_USER, _ANSWER, _FOLLOW_UP], prompt=True).rpartition("ANSWERMARK")[2]
            between = between.partition("FOLLOWUPMARK")[0]
        except BadRow:
            between = after
        last, earlier = self.control.findall(after), self.control.findall(between)
        candidates = [token for token in last if token in earlier] or last
        if not candidates:  # Some models end their turn by opening the user's.
            candidates = [token for token in earlier[:1] if token in self.stops]
        end = next((token for token in candidates if token in self.stops), candidates[0] if candidates else eos)
        closer = end if end in earlier else earlier[0] if earlier and last else None
        return end, between[: between.index(closer) + len(closer)] if closer else after.rstrip()

    def adapt(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Rewrites what the template would drop or refuse into messages that it shows."""
        messages = [self._with_reasoning(each) if each["role"] == "assistant" else each for each in messages]
        if any("tool_calls" in each or each["role"] == "tool" for each in messages):
            if self._has_calls:
                messages = _with_call_ids(messages)
            else:
                self.adaptations.add("tool calls")
                messages = _calls_as_text(messages)
        if tools and not self._has_tools:
            self.adaptations.add("tools")
            text = "\n".join(["You can call these tools:", *(json.dumps(each, ensure_ascii=False) for each in tools)])
            own = [each["content"] for each in messages[:1] if each["role"] == "system"]
            messages, tools = [{"role": "system", "content": "\n\n".join([*own, text])}, *messages[len(own) :]], None
        if messages[0]["role"] == "system" and not self._has_system:
            self.adaptations.add("system messages")
            messages = _joined([messages[0] | {"role": "user"}, *messages[1:]])
        return messages, tools

    def _with_reasoning(self, message: Message) -> Message:
        """Reasoning goes in its own field if the template reads that, and otherwise in <think> tags."""
        if self._has_reasoning:
            if "reasoning_content" not in message and (inline := THINKING.match(message["content"])):
                return message | {"reasoning_content": inline[1].strip(), "content": message["content"][inline.end() :]}
        elif "reasoning_content" in message:
            message = dict(message)
            message["content"] = f"<think>\n{message.pop('reasoning_content')}\n</think>\n\n{message['content']}"
        return message


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Some templates need each call to have an id of nine characters, and each result to name its call."""
    result: list[Message] = []
    waiting: list[dict[str, Any]] = []
    for number, message in enumerate(messages):
        if "tool_calls" in message:
            waiting = [{"id": f"c{number:05}{at:03}"} | call for at, call in enumerate(message["tool_calls"])]
            message = message | {"tool_calls": list(waiting)}
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        result.append(message)
    return result


def _with_json_arguments(message: Message) -> Message:
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in message.get("tool_calls", [])
    ]
    return message | {"tool_calls": calls} if calls else message


def _calls_as_text(messages: list[Message]) -> list[Message]:
    result: list[Message] = []
    for message in messages:
        if message["role"] == "tool":
            message = {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
        elif "tool_calls" in message:
            message = dict(message)
            calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.pop("tool_calls")]
            parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            message["content"] = "\n".join(filter(None, parts))
        result.append(message)
    return _joined(result)


def _joined(messages: list[Message]) -> list[Message]:
    """Joins user messages in a row, since templates without a role for them also demand that roles alternate."""
    result: list[Message] = []
    for message in messages:
        if result and message["role"] == result[-1]["role"] == "user":
            result[-1] = result[-1] | {"content": f"{result[-1]['content']}\n\n{message['content']}"}
        else:
            result.append(message)
    return result
