"""Splits a rendered conversation into what the model is given and what it has to write.

Generation markers in the template are not needed. An answer is what the template adds to the generation prompt, so the
last prompt is always exactly what inference will send. Earlier answers are found in that prompt by changing the
messages around them and seeing where the text changes. Every piece is checked against its messages.
"""

from collections.abc import Collection
from functools import lru_cache
from typing import NamedTuple

from ftlaunch.data.chat.checks import (
    TEMPLATE_FIX,
    check_learned,
    check_shown,
    check_tools,
    holds,
    holds_content,
    missing_from,
)
from ftlaunch.data.chat.messages import Message, Tools
from ftlaunch.data.chat.template import TAG, TOOL, ChatTemplate, shared_length
from ftlaunch.data.rows import BadRow

_PROBE = "\ufdd1"  # A noncharacter, which text does not contain.
Shape = tuple[tuple[str, bool, bool, int], ...]
"""For each message: its role, whether it has content and reasoning, and how many calls."""


class Piece(NamedTuple):
    text: str
    learned: bool


class Turns:
    """One conversation up to its last answer. `earlier` are the places of the answers in it that get a piece."""

    def __init__(
        self,
        template: ChatTemplate,
        history: list[Message],
        tools: Tools,
        steps: frozenset[str],
        earlier: Collection[int] = (),
    ) -> None:
        self.template = template
        self.history = history
        self.tools = tools
        self.steps = steps
        self.earlier = earlier
        self.remarks: set[str] = set()
        self._shown = history
        if earlier and not template.keeps_text_beside_calls:
            # That text is put back where the model writes it, so the template must not show it elsewhere.
            self._shown = [
                each | {"content": ""} if index in earlier and "tool_calls" in each else each
                for index, each in enumerate(history)
            ]
        self._prompt = self._render(self._shown, True)

    def _render(self, messages: list[Message], prompt: bool) -> str:
        return self.template.render(messages, self.tools, self.steps, prompt)

    def prompt(self) -> str:
        """The generation prompt, as inference sends it."""
        return self._prompt if self._shown is self.history else self._render(self.history, True)

    def answer(self, message: Message) -> str:
        """What the model should write after the prompt, through the token that stops it."""
        return self._ended(self._written(self._shown, self._prompt, message), message)

    def context(self) -> list[Piece]:
        """The prompt in pieces: what comes before each earlier answer, that answer, and what follows the last."""
        pieces = []
        at = 0
        first = int(self.history[0]["role"] == "system")
        for index in self.earlier:
            start, end, opener, text = self._earlier_answer(index)
            if start < at:
                raise BadRow("has turns that the chat template reorders", TEMPLATE_FIX)
            check_shown(self._prompt[at:start], self.history[first:index])
            pieces += [Piece(self._prompt[at:start] + opener, False), Piece(text, True)]
            at = end
            first = index + 1
        pieces.append(Piece(self._prompt[at:], False))
        check_shown(pieces[-1].text, self.history[first:])
        if self.tools or self.history[0]["role"] == "system":  # Some templates move these to the last question.
            given = "".join(piece.text for piece in pieces[::2])
            check_shown(given, [each for each in self.history[:1] if each["role"] == "system"])
            check_tools(given, self.tools)
        return pieces

    def _earlier_answer(self, index: int) -> tuple[int, int, str, str]:
        """Where the answer starts and ends in the prompt, and what takes its place: an opener, and what is learned."""
        before = self._shown[:index]
        message = self.history[index]
        prompt = self._render(before, True)
        written = self._written(before, prompt, message)
        text = self._ended(written, message)
        if self._prompt.startswith(prompt + text):
            return len(prompt), len(prompt) + len(text), "", text
        start, opener = self._turn_start(before, prompt, self._shown[index:], self._prompt)
        end = self._turn_end(index, start, written)
        shown = self._prompt[start:end]
        if self.template.stop.search(shown) and not missing_from(shown, message):
            return start, end, "", shown
        # The template drops something from earlier turns, such as their reasoning or the token that stopped them.
        self.remarks.add("turn_restored")
        return start, end, opener, text

    def _written(self, before: list[Message], prompt: str, message: Message) -> str:
        whole = self._render([*before, message], False)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
            opener = ""
        else:
            start, opener = self._turn_start(before, prompt, [message], whole)
            text = whole[start:]
        text = self._with_reasoning(text, _reasoning(message), prompt.rstrip(), opener)
        text = text[: stop.end()] if (stop := self.template.stop.search(text)) else text.rstrip()
        if "tool_calls" in message and not holds_content(text, message):
            text = self._with_text(text, before, prompt, message)
        check_learned(text, message)
        return text

    def _with_reasoning(self, text: str, reasoning: str, prompt: str, opener: str) -> str:
        """`text` with the reasoning that the template dropped, and with the thought closed that the prompt opens."""
        opening, closing = self.template.thought_marks
        is_open = prompt.endswith(opening.strip())
        if not reasoning and not is_open:
            return text
        if not is_open and ("think" in opener or opening.strip() in opener or prompt.endswith(closing.strip())):
            fix = "turn it on, for most models with tokenizer.template_args.enable_thinking=true"
            raise BadRow("has reasoning, but the chat template has thinking turned off", fix)
        if reasoning and not (TAG.findall(closing)[0] in text and holds(text, reasoning)):
            text = self.template.thought.sub("", text, count=1).removeprefix(closing.strip()).lstrip()
            return f"{'' if is_open else opening}{reasoning}{closing}{text}"
        if is_open and closing.strip() not in text:
            return closing + text
        return text.removeprefix(opening.strip()).removeprefix("\n" if opener else "") if is_open else text

    def _with_text(self, calls: str, before: list[Message], prompt: str, message: Message) -> str:
        """`calls` behind the text that the template drops or moves, where that text needs no header of its own."""
        content: str = message["content"].rpartition("</think>")[2].strip()
        alone = self._written(before, prompt, {key: each for key, each in message.items() if key != "tool_calls"})
        at = alone.rfind(content)
        if at < 0 or not calls.startswith(alone[:at].rstrip()):
            fix = f"remove that text, or {TEMPLATE_FIX}"
            raise BadRow("has text beside a tool call, for which the chat template has no place", fix)
        self.remarks.add("text_beside_call")
        return alone[:at] + content + calls[len(alone[:at].rstrip()) :].lstrip()

    def _ended(self, written: str, message: Message) -> str:
        if self.template.stop.search(written):
            return written
        return written + (self.template.call_end if "tool_calls" in message else self.template.end)

    def _turn_start(self, before: list[Message], prompt: str, rest: list[Message], text: str) -> tuple[int, str]:
        """Where the turn after `before` starts in `text`, and what only the generation prompt has at that point."""
        probed = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _PROBE}]
        in_prompt = shared_length(prompt, self._render(probed, True))
        in_text = shared_length(text, self._render(probed + rest, text is self._prompt))
        header = shared_length(prompt[in_prompt:], text[in_text:])
        for tag in TAG.finditer(prompt, in_prompt):
            if tag.start() < in_prompt + header < tag.end():
                header = tag.start() - in_prompt
        return in_text + header, prompt[in_prompt + header :]

    def _turn_end(self, index: int, start: int, written: str) -> int:
        following = len(self._prompt)
        if index + 1 < len(self._shown):
            probed = list(self._shown)
            probed[index + 1] = probed[index + 1] | {"content": _PROBE + probed[index + 1]["content"]}
            following = shared_length(self._prompt, self._render(probed, True))
        if stop := self.template.stop.search(self._prompt, start, following):
            return stop.end()
        content = self.history[index]["content"].strip()
        for ending in (written, self.template.closing, written[-12:], content[-12:]):
            if ending and (found := self._prompt.rfind(ending, start, following)) >= 0:
                return found + len(ending)
        raise BadRow("has an earlier answer that the chat template leaves out", TEMPLATE_FIX)


def _reasoning(message: Message) -> str:
    if "reasoning_content" in message:
        return str(message["reasoning_content"]).strip()
    thought, closed, _ = str(message["content"]).partition("</think>")
    return thought.rpartition("<think>")[2].strip() if closed else ""


def shape_of(messages: list[Message]) -> Shape:
    return tuple(
        [
            (each["role"], bool(each["content"]), bool(each.get("reasoning_content")), len(each.get("tool_calls", ())))
            for each in messages
        ]
    )


@lru_cache(maxsize=4096)
def problem_with_shape(
    template: ChatTemplate, shape: Shape, has_tools: bool, steps: frozenset[str], earlier: tuple[int, ...]
) -> tuple[str, str, str] | None:
    """Tries a conversation of this shape whose every text is unique, and returns the arguments of its `BadRow`.

    In a real row, a "2" that vanished is found elsewhere, and a user's "yes" cannot be told from the assistant's.
    """
    messages: list[Message] = []
    for index, (role, has_content, has_reasoning, calls) in enumerate(shape):
        message: Message = {"role": role, "content": f"Turn{index}Text" if has_content else ""}
        if has_reasoning:
            message["reasoning_content"] = f"Turn{index}Thought"
        for number in range(calls):
            function = {"name": f"Turn{index}Call{number}x", "arguments": {"key": f"Turn{index}Value{number}x"}}
            message.setdefault("tool_calls", []).append({"type": "function", "function": function})
        messages.append(message)
    *history, answer = template.with_call_ids(messages)
    try:
        turns = Turns(template, history, [TOOL] if has_tools else None, steps, earlier)
        learned = [*(piece.text for piece in turns.context()[1::2]), turns.answer(answer)]
    except BadRow as bad:
        return bad.problem, bad.fix, bad.detail
    for index, text in zip((*earlier, len(history)), learned, strict=True):
        if "Turn" in text.replace(f"Turn{index}T", "").replace(f"Turn{index}C", "").replace(f"Turn{index}V", ""):
            return "has a turn that the chat template mixes into an answer", TEMPLATE_FIX, ""
    return None
