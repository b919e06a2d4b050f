"""Splits a rendered conversation into what the model is given and what it has to write.

Generation markers in the template are not needed. An answer is what the template adds to the generation prompt, so the
last prompt is always exactly what inference will send. Earlier answers are found in that prompt by changing the
messages around them and seeing where the text changes.
"""

import re
from os.path import commonprefix
from typing import NamedTuple

from ftlaunch.data.chat.messages import Message
from ftlaunch.data.chat.template import THINKING, ChatTemplate, Tools
from ftlaunch.data.rows import BadRow

_PROBE = "\ufdd1"  # A noncharacter, which text does not contain.
_TAG = re.compile(r"<[^<>\s]{1,40}>|\[/?[A-Z_]{2,30}\]")
_TEMPLATE_FIX = "give another template with tokenizer.chat_template"


class Piece(NamedTuple):
    text: str
    learned: bool


class Turns:
    """One conversation up to its last answer, already adapted to the template."""

    def __init__(self, template: ChatTemplate, history: list[Message], tools: Tools) -> None:
        self.template, self.history, self.tools = template, history, tools
        self.prompt = template.render(history, tools, prompt=True)

    def answer(self, message: Message) -> str:
        """What the model should write after `prompt`, through its end token."""
        return self._ended(self._written(self.history, self.prompt, message))

    def context(self) -> list[Piece]:
        """`prompt`, with the earlier answers in it marked as learned."""
        pieces, at = [], 0
        for index, message in enumerate(self.history[:-1]):
            if message["role"] != "assistant" or message.get("weight") == 0:
                continue
            before = self.history[:index]
            if not any(each["role"] == "user" for each in before):
                continue  # A greeting that nothing prompts.
            prompt = self.template.render(before, self.tools, prompt=True)
            written = self._written(before, prompt, message)
            if self.prompt.startswith(prompt + self._ended(written)):
                start, text, opener = len(prompt), self._ended(written), ""
                end = start + len(text)
            else:
                start, opener = self._turn_start(before, prompt, self.history[index:], self.prompt)
                end = self._turn_end(index, start, written)
                text = self.prompt[start:end]
                if _reasoning(message) in text:
                    opener = ""
                else:  # The template drops earlier reasoning, which is put back as the model would have written it.
                    text = written if self.template.closing in written else written + self.template.closing
            if start < at:
                raise BadRow("has turns that the chat template reorders", _TEMPLATE_FIX)
            pieces += [Piece(self.prompt[at:start] + opener, False), Piece(text, True)]
            at = end
        return [*pieces, Piece(self.prompt[at:], False)]

    def _written(self, before: list[Message], prompt: str, message: Message) -> str:
        whole = self.template.render([*before, message], self.tools)
        reasoning = _reasoning(message)
        if whole.startswith(prompt):
            text, opener = whole[len(prompt) :], ""
        else:
            start, opener = self._turn_start(before, prompt, [message], whole)
            text = whole[start:]
        thinking = prompt.rstrip().endswith("<think>")
        if reasoning and not thinking and (opener.strip() or prompt.rstrip().endswith("</think>")):
            fix = "turn it on, for most models with tokenizer.template_args.enable_thinking=true"
            raise BadRow("has reasoning, but the chat template has thinking turned off", fix)
        if reasoning not in text:
            text = THINKING.sub("", text, count=1).removeprefix("</think>").lstrip()
            text = f"{'' if thinking else '<think>'}\n{reasoning}\n</think>\n\n{text}".lstrip()
        elif thinking and "</think>" not in text:
            text = f"\n</think>\n\n{text}"  # The prompt opens a thought that this answer does not have.
        elif thinking:
            text = text.removeprefix("<think>").removeprefix("\n" if opener else "")
        # The content's end is compared, since templates trim it and move the reasoning at its start.
        if message["content"].rpartition("</think>")[2].strip()[-40:] not in text:
            raise BadRow("has an answer that the chat template leaves out or changes", _TEMPLATE_FIX)
        for token in (self.template.end, *self.template.stops):
            if token and token in text:
                return text[: text.rindex(token) + len(token)]
        return text.rstrip()

    def _ended(self, written: str) -> str:
        end = self.template.end or ""
        return written if written.endswith((end, *self.template.stops)) else written + end

    def _turn_start(self, before: list[Message], prompt: str, rest: list[Message], text: str) -> tuple[int, str]:
        """Where the turn after `before` starts in `text`, and what only the generation prompt has at that point."""
        probed = [*before[:-1], before[-1] | {"content": before[-1]["content"] + _PROBE}]
        in_prompt = _shared(prompt, self.template.render(probed, self.tools, prompt=True))
        in_text = _shared(text, self.template.render(probed + rest, self.tools, prompt=rest[-1]["role"] != "assistant"))
        header = _shared(prompt[in_prompt:], text[in_text:])
        for tag in _TAG.finditer(prompt, in_prompt):
            if tag.start() < in_prompt + header < tag.end():
                header = tag.start() - in_prompt
        return in_text + header, prompt[in_prompt + header :]

    def _turn_end(self, index: int, start: int, written: str) -> int:
        probed = list(self.history)
        probed[index + 1] = probed[index + 1] | {"content": _PROBE + probed[index + 1]["content"]}
        following = _shared(self.prompt, self.template.render(probed, self.tools, prompt=True))
        closing = self.template.closing
        content = self.history[index]["content"].strip()
        for ending in (self._ended(written), written, closing, written[-12:], content[-12:]):
            if ending and (found := self.prompt.rfind(ending, start, following)) >= 0:
                return found + len(ending)
        raise BadRow("has an earlier answer that the chat template leaves out", _TEMPLATE_FIX)


def _shared(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 - characters are what is wanted


def _reasoning(message: Message) -> str:
    if "reasoning_content" in message:
        return str(message["reasoning_content"]).strip()
    thought, closed, _ = str(message["content"]).partition("</think>")
    return thought.rpartition("<think>")[2].strip() if closed else ""
