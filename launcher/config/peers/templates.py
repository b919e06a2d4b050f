"""The prompt formats that the tools know by name, and the chat template that writes each."""

import json
import re
from dataclasses import dataclass, replace

from ftlaunch.config.template_marks import START, TOKEN_BREAK

EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
_PLACES = {"{eos}": "eos_token", "{bos}": "bos_token"}
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c]|<start_of_turn>|\{[be]os\}")


@dataclass(frozen=True, kw_only=True)
class Format:
    """The text around each kind of message. It may hold `{text}`, `{bos}` and `{eos}`."""

    user: str = "{text}"
    cue: str = ""
    """What asks for an answer."""
    answer: str = "{text}{eos}"
    system: str = "{text}"
    default_system: str = ""
    start: str = ""
    """`{bos}`; or `START`, for whatever the tokenizer puts before plain text."""
    between: str = ""
    """Follows an answer that is not the last message."""
    system_in_question: bool = False
    """The system message is part of the first question's text."""
    trims: bool = False
    ends_with_eos: bool = False
    """The last answer gets the tokenizer's end token too, if that is another than the format's."""
    empty_thought: str = ""
    """Where an answer without reasoning gets `EMPTY_THOUGHT`: in the `answer`, or in the `prompt`."""
    drops_earlier_thoughts: bool = False
    has_breaks: bool = False
    """Each message is tokenized on its own, and so is text after `{bos}` or `{eos}`."""

    def template(self) -> str:
        """Returns a value for `tokenizer.chat_template`."""
        if replace(self, has_breaks=False) == CHATML:
            return "chatml"
        if self == PLAIN_TEXT:
            return "none"
        text = "(message['content'] | trim)" if self.trims else "message['content']"
        cue = self._written(self.cue + EMPTY_THOUGHT * (self.empty_thought == "prompt"))
        return (
            (START if self.start == START else self._written(self.start))
            + "{% set has_system = messages[0]['role'] == 'system' %}"
            + f"{{% set system = messages[0]['content'] if has_system else {_quoted(self.default_system)} %}}"
            + "{% for message in (messages[1:] if has_system else messages) %}"
            + f"{{% if message['role'] == 'assistant' %}}{self._answer(text, cue)}"
            + f"{{% else %}}{self._question(text)}{{% endif %}}"
            + "{% endfor %}"
            + (f"{{% if add_generation_prompt %}}{cue}{{% endif %}}" if cue else "")
        )

    def _question(self, text: str) -> str:
        system = self._written(
            self.system, "(system | trim)" if self.trims and not self.system_in_question else "system"
        )
        system = f"{{% if loop.first and system %}}{system}{{% endif %}}"
        if self.system_in_question:
            before, _, after = self.user.partition("{text}")
            return self._break(self.user) + self._written(before) + system + self._written("{text}" + after, text)
        return self._break(self.system) + system + self._break(self.user) + self._written(self.user, text)

    def _answer(self, text: str, cue: str) -> str:
        answer = self._written(self.answer, text)
        without_thought = self._written(self.answer, f"{text}.split('</think>')[-1].lstrip('\\n')")
        if self.empty_thought == "answer":
            thought = self._written(EMPTY_THOUGHT) + self._break(self.answer)
            answer = f"{{% if '</think>' not in {text} %}}{thought}{{% endif %}}{answer}"
        elif self.empty_thought:
            answer = self._break(self.answer) + without_thought
        if self.drops_earlier_thoughts:
            earlier = self._written(self.cue) + self._break(self.answer) + without_thought
            written = f"{{% if loop.last %}}{cue}{answer}{{% else %}}{earlier}{{% endif %}}"
        else:
            written = cue + (self._break(self.answer) if not self.empty_thought else "") + answer
        if self.ends_with_eos:
            end = _quoted(self.answer.removeprefix("{text}"))
            written += f"{{% if loop.last and eos_token != {end} %}}{{{{ eos_token }}}}{{% endif %}}"
        if self.between:
            written += f"{{% if not loop.last or add_generation_prompt %}}{self._written(self.between)}{{% endif %}}"
        return written

    def _break(self, following: str) -> str:
        """Returns the mark that keeps a token from reaching into this text. None reaches into a special token."""
        return TOKEN_BREAK if self.has_breaks and not _SPECIAL_TOKEN.match(following) else ""

    def _written(self, pattern: str, text: str = "") -> str:
        parts = [part for part in re.split(r"(\{(?:text|bos|eos)\})", pattern) if part]
        written = ""
        for before, part in zip(["", *parts], parts, strict=False):
            written += self._break(part) if before in _PLACES else ""
            written += f"{{{{ {text if part == '{text}' else _PLACES.get(part) or _quoted(part)} }}}}"
        return written


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def with_headers(opening: str, closing: str, end: str, assistant: str = "assistant") -> Format:
    """Returns a format in which each message is its role between two marks, its text, and an end."""
    return Format(
        system=f"{opening}system{closing}{{text}}{end}",
        user=f"{opening}user{closing}{{text}}{end}",
        cue=f"{opening}{assistant}{closing}",
        answer=f"{{text}}{end}",
    )


PLAIN_TEXT = Format(start=START)
CHATML = with_headers("<|im_start|>", "\n", "<|im_end|>\n")
LLAMA3 = replace(with_headers("<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>"), start="{bos}")
PHI = with_headers("<|", "|>\n", "<|end|>\n")
GEMMA = replace(
    with_headers("<start_of_turn>", "\n", "<end_of_turn>\n", "model"),
    system="{text}\n\n",
    system_in_question=True,
    start="{bos}",
)
MISTRAL = Format(
    user="[INST] {text}[/INST]", answer=" {text}{eos}", system="{text}\n\n", system_in_question=True, start="{bos}"
)
LLAMA2 = Format(user="{bos}[INST] {text} [/INST]", system="<<SYS>>\n{text}\n<</SYS>>\n\n", system_in_question=True)
VICUNA = Format(
    user="USER: {text} ",
    cue="ASSISTANT:",
    default_system="A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions.",
)
ALPACA = Format(user="### Instruction:\n{text}\n\n", cue="### Response:\n")
ALPACA_TASK = (
    "Below is an instruction that describes a task{}. Write a response that appropriately completes the request."
)
