"""Renders a chat template, and finds out by trial what it can express and how it ends an answer."""

import re
from collections.abc import Iterable
from functools import cache, lru_cache, partial
from os.path import commonprefix
from pathlib import Path
from typing import Any

from ftlaunch.config.template_marks import TOKEN_BREAK
from ftlaunch.data.chat.adaptations import adapted
from ftlaunch.data.chat.formats import FORMATS
from ftlaunch.data.chat.messages import Message, Tools
from ftlaunch.data.chat.parts import IMAGE
from ftlaunch.data.rows import BadRow
from ftlaunch.findings import refuse

BREAK = "\ufdd0"
"""A noncharacter at which text is split before it is tokenized. Inside special-token text, it keeps that text."""
TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]")
THINK_MARKS = ("<think>\n", "\n</think>\n\n")
_SYSTEM: Message = {"role": "system", "content": "SYSTEMMARK"}
_USER: Message = {"role": "user", "content": "QUESTIONMARK"}
_ANSWER: Message = {"role": "assistant", "content": "ANSWERMARK"}
_FOLLOW_UP: Message = {"role": "user", "content": "FOLLOWUPMARK"}
_THOUGHT = {"reasoning_content": "THOUGHTMARK"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
TOOL = {"type": "function", "function": {"name": "TOOLMARK", "description": "A tool.", "parameters": _PARAMETERS}}


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)")


def shared_length(*texts: str) -> int:
    return len(commonprefix(texts))  # noqa: RUF071 - characters are what is wanted


def read_template(setting: str) -> str:
    """Reads `tokenizer.chat_template`, which is Jinja, or names a file of it or a format."""
    if not setting or "{{" in setting or "{%" in setting:
        return setting
    if setting in FORMATS and not Path(setting).is_file():
        return FORMATS[setting]
    try:
        return Path(setting).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as failure:
        message = f"tokenizer.chat_template is neither Jinja nor a readable file: {failure}"
        raise refuse("chat_template", message, f"give a UTF-8 .jinja file, or one of {', '.join(FORMATS)}") from None


@lru_cache(maxsize=64)
def _compiled(source: str) -> Any:
    """Compiles Jinja in transformers' sandbox, with its filters."""
    from transformers.utils.chat_template_utils import _compile_jinja_template

    template = _compile_jinja_template(source)
    decide = template.environment.is_safe_attribute
    verdicts = {}

    def is_safe_attribute(owner: Any, name: str, value: Any) -> bool:
        # The sandbox decides by the type and the name alone, and deciding is half the time of rendering.
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = decide(owner, name, value)
        return bool(verdicts[key])

    template.environment.is_safe_attribute = is_safe_attribute
    return template


@cache
def _compiled_steps(steps: frozenset[str]) -> Any:
    return _compiled(adapted("", steps))


def _exchange(call_id: str = "c00000000", text: str = "") -> list[Message]:
    call = {"id": call_id, "type": "function", "function": {"name": "CALLMARK", "arguments": {"key": "ARGUMENTMARK"}}}
    result = {"role": "tool", "content": "RESULTMARK", "name": "CALLMARK", "tool_call_id": call_id}
    return [_USER, {"role": "assistant", "content": text, "tool_calls": [call]}, result]


def _with_image_parts(message: Message) -> Message:
    """The message as a processor takes it. The steps may have put its text into one part."""
    text = content if isinstance(content := message["content"], str) else content[0]["text"]
    if IMAGE not in text:
        return message
    pieces = filter(None, re.split(f"({IMAGE})", text))
    parts = [{"type": "image"} if piece == IMAGE else {"type": "text", "text": piece} for piece in pieces]
    return message | {"content": parts}


class ChatTemplate:
    """Raises `BadRow` where the template fails. `stop_ids` are the tokens at which the model is known to stop.

    With `breaks`, it writes a `BREAK` for each `TOKEN_BREAK` in its source.
    """

    def __init__(
        self, tokenizer: Any, arguments: dict[str, Any], stop_ids: Iterable[int], breaks: bool = False
    ) -> None:
        self._sources = {tools: tokenizer.get_chat_template(tools=[TOOL] if tools else None) for tools in (False, True)}
        if breaks:
            mark = f"{{{{ '{BREAK}' }}}}"
            self._sources = {tools: source.replace(TOKEN_BREAK, mark) for tools, source in self._sources.items()}
        self._arguments = {**tokenizer.special_tokens_map, **arguments}
        self._globals: dict[str, Any] = {}
        added = [token.content for token in tokenizer.added_tokens_decoder.values()]
        self.control = any_of(token for token in added if token.strip())
        self.stops: list[str] = tokenizer.convert_ids_to_tokens(list(stop_ids))

        self._always: frozenset[str] = frozenset()
        if not self._shows([_USER, _ANSWER], "QUESTIONMARK", "ANSWERMARK"):
            if not self._shows([_USER, _ANSWER], "QUESTIONMARK", "ANSWERMARK", steps=["parts"]):
                self.render([_USER, _ANSWER])
                raise BadRow("is left out by the chat template", detail="it does not show the messages' content")
            self._always = frozenset(["parts"])
        self._has_system = self._shows([_SYSTEM, _USER], "SYSTEMMARK")
        later = [_USER, _ANSWER, _SYSTEM | {"content": "LATERMARK"}, _FOLLOW_UP]
        in_place = re.compile("ANSWERMARK.*LATERMARK.*FOLLOWUPMARK", re.DOTALL)
        self._has_later_system = all(in_place.search(self._trial(each)) for each in (later, [_SYSTEM, *later]))
        self._has_tools = self._shows([_USER], "TOOLMARK", tools=[TOOL])
        self.end, self.closing = self._find_end(tokenizer.eos_token)
        after = self.render([_USER, _ANSWER]).rpartition("ANSWERMARK")[2]
        self.trailer = after.partition(self.end)[2] if self.end else ""
        """What follows the end token, where the conversation ends with an answer."""
        self.stop = any_of({self.end, *self.stops} - {""})
        """Matches any token that ends generation."""
        self._try_calls()
        self._try_reasoning()

    def render(
        self, messages: list[Message], tools: Tools = None, steps: frozenset[str] = frozenset(), prompt: bool = False
    ) -> str:
        """Renders behind these steps of `adaptations.STEPS`, as `apply_chat_template` does in three times as long."""
        # transformers gives reasoning both of its names.
        messages = [
            {"thinking": each["reasoning_content"]} | each if "reasoning_content" in each else each for each in messages
        ]
        given: dict[str, Any] = {
            "messages": messages,
            "tools": tools,
            "documents": None,
            "add_generation_prompt": prompt,
        }
        try:
            template = _compiled(self._sources[bool(tools)])
            self._globals = self._globals or {**template.globals, **self._arguments}
            if steps or self._always:
                rewritten = vars(_compiled_steps(steps | self._always).make_module(given))
                given |= {name: rewritten[name] for name in ("messages", "tools") if name in rewritten}
            if any(IMAGE in each["content"] for each in messages):
                given["messages"] = list(map(_with_image_parts, given["messages"]))
            return "".join(template.root_render_func(template.new_context(self._globals | given, shared=True)))
        except Exception as failure:  # A template is a program, and can raise anything.
            fix = "correct them, or give another template with tokenizer.chat_template"
            raise BadRow("is refused by the chat template", fix, str(failure)[:200]) from None

    def sample(self) -> str:
        return self.render([_USER, _ANSWER]) + self.render([_USER], prompt=True)

    def _trial(self, messages: list[Message], tools: Tools = None, steps: Iterable[str] = ()) -> str:
        try:
            return self.render(messages, tools, frozenset(steps), prompt=messages[-1]["role"] != "assistant")
        except BadRow:
            return ""

    def _shows(self, messages: list[Message], *marks: str, tools: Tools = None, steps: Iterable[str] = ()) -> bool:
        text = self._trial(messages, tools, steps)
        return all(mark in text for mark in marks) and "'type': 'text'" not in text

    def _find_end(self, eos: str | None) -> tuple[str, str]:
        """The token that ends the last answer, and the text that ends an earlier one."""
        after = self.render([_USER, _ANSWER]).rpartition("ANSWERMARK")[2]
        between = self._trial([_USER, _ANSWER, _FOLLOW_UP]).rpartition("ANSWERMARK")[2].partition("FOLLOWUPMARK")[0]
        between = between or after
        last = self.control.findall(after)
        earlier = self.control.findall(between)
        candidates = [token for token in last if token in earlier] or last
        if not candidates:  # Some models end their turn by opening the user's.
            candidates = [token for token in earlier[:1] if token in self.stops]
        # A token that also closes the reasoning would stop the model before its answer.
        inside = self._trial([_USER, _ANSWER | _THOUGHT]).partition("THOUGHTMARK")[2].partition("ANSWERMARK")[0]
        ends = [token for token in candidates if token in self.stops] + [
            each for each in candidates if each not in inside
        ]
        end = ends[0] if ends else eos
        closer = end if end in earlier else earlier[0] if earlier and last else None
        return end or "", between[: between.index(closer) + len(closer)] if closer else after.rstrip()

    def _try_calls(self) -> None:
        marks = ("CALLMARK", "ARGUMENTMARK", "RESULTMARK")
        ways = (
            steps for steps in ([], ["JSON arguments"]) if self._shows(_exchange(), *marks, tools=[TOOL], steps=steps)
        )
        self._call_steps = next(ways, ["tool calls"])
        # Mistral's templates write the system message into the last question, but only if nothing follows that.
        if self._has_system and "SYSTEMMARK" not in self._trial([_SYSTEM, *_exchange()], [TOOL], self._call_steps):
            self._call_steps = [*self._call_steps, "system message before results"]
        trial = partial(self._trial, tools=[TOOL], steps=self._call_steps)
        self._takes_any_id = bool(trial(_exchange("call_0000000000000001")) and trial(_exchange("c1")))
        between = trial(_exchange()).rpartition("ARGUMENTMARK")[2].partition("RESULTMARK")[0]
        self.call_end = found[0] if (found := self.stop.search(between)) else self.end
        """The token that ends a turn of tool calls."""
        earlier = trial([*_exchange(text="TEXTMARK"), _ANSWER, _FOLLOW_UP])
        self.keeps_text_beside_calls = "TEXTMARK" in earlier.partition("RESULTMARK")[0]

    def _try_reasoning(self) -> None:
        """Finds whether reasoning has a field of its own, and the marks that the template writes around it."""
        self.thought_marks = THINK_MARKS
        self._has_reasoning = False
        for answer in (_ANSWER, _exchange()[1]):
            before, found, after = self._trial([_USER, answer | _THOUGHT]).partition("THOUGHTMARK")
            if not found:
                continue
            # Where only calls have reasoning, it is written in <think> tags unless the template has marks of its own.
            self._has_reasoning = answer is _ANSWER
            tags = [tag.start() for tag in TAG.finditer(before, before.find("QUESTIONMARK"))]
            differs = shared_length(before, self._trial([_USER, answer]))
            opening = before[max((at for at in tags if at <= differs), default=differs) :]
            closer = TAG.search(after)
            closing = after.partition("ANSWERMARK")[0] if answer is _ANSWER else after[: closer.end() if closer else 0]
            if "</think>" not in after and TAG.match(opening) and TAG.search(closing):
                self.thought_marks = (opening, closing)
                self._has_reasoning = True
            break
        marks = [THINK_MARKS, self.thought_marks]
        loose = [[r"\s*".join(map(re.escape, mark.split())) for mark in pair] for pair in marks]
        self.thought = re.compile("|".join(rf"\s*{opening}(.*?){closing}\s*" for opening, closing in loose), re.DOTALL)
        """Matches reasoning that is written out, in <think> tags or the template's own marks."""

    def steps_for(self, messages: list[Message], tools: Tools) -> frozenset[str]:
        """The steps of `adaptations.STEPS` that this conversation needs."""
        steps = set(self._always)
        for index, message in enumerate(messages):
            role = message["role"]
            if role == "system":
                if not self._has_system:
                    steps.add("system messages")
                elif index and not self._has_later_system:
                    steps.add("later system messages")
            elif role == "tool" or "tool_calls" in message:
                steps.update(self._call_steps)
            if "reasoning_content" in message and not self._has_reasoning:
                steps.add("reasoning")
        if tools and not self._has_tools:
            steps.update(["tools"] if self._has_system else ["tools", "system messages"])
        return frozenset(steps)

    def with_reasoning_apart(self, message: Message) -> Message:
        """Moves reasoning that is written out at the start of an answer to its field, if the template reads that."""
        if not self._has_reasoning or "reasoning_content" in message:
            return message
        if not (inline := self.thought.match(message["content"])):
            return message
        thought = (inline[1] or inline[2] or "").strip()
        return message | {"reasoning_content": thought, "content": message["content"][inline.end() :]}

    def with_call_ids(self, messages: list[Message]) -> list[Message]:
        """Gives each call an id that the template takes, and each result its call's id and name."""
        result: list[Message] = []
        waiting: list[tuple[str | None, dict[str, Any]]] = []
        for number, message in enumerate(messages):
            if "tool_calls" in message:
                waiting = []
                for at, call in enumerate(message["tool_calls"]):
                    keeps = "id" in call and (self._takes_any_id or re.fullmatch("[A-Za-z0-9]{9}", call["id"]))
                    own = call["id"] if keeps else f"c{number:05}{at:03}"  # Some demand nine characters.
                    waiting.append((call.get("id"), {"id": own} | call | {"id": own}))
                message = message | {"tool_calls": [call for _, call in waiting]}
            elif message["role"] == "tool" and waiting:
                named = [each for each in waiting if each[0] and each[0] == message.get("tool_call_id")]
                named += [each for each in waiting if each[1]["function"]["name"] == message.get("name")]
                waiting.remove(found := (named or waiting)[0])
                message = {"name": found[1]["function"]["name"]} | message | {"tool_call_id": found[1]["id"]}
            result.append(message)
        return result
