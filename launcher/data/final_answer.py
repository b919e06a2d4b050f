"""Finds the final answer in a completion, or in a reference that is a worked solution."""

import re
from dataclasses import dataclass

THOUGHTS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|begin_of_thought|>": "<|end_of_thought|>",
    "<|channel|>analysis": "<|channel|>final<|message|>",
}
"""The marks with which models open and close their reasoning."""

_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<=\s)([^\s$]+))")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(.*)")
_NUMBERED_TITLE = re.compile(r"\**\d+(\.\d+)*[.):]\s+\S")
_HEADING = re.compile(r"^[ \t]*#{1,6}[ \t].*", re.MULTILINE)
_ANNOUNCEMENT = re.compile(r"\banswer\**(?:\s+is\b\**:?|\s*:)\**\s*(.+)", re.IGNORECASE)
_RETRACTION = re.compile(r"[.!,]\s+(?:wait|no,|actually|correction|I mean)", re.IGNORECASE)
_OR = re.compile(r"(?:\W|\\text)*or\W*")
"""Between two boxes that offer a choice."""
_END_OF_SENTENCE = re.compile(r"\.\s+(?=[A-Z])|,\s+(?=[a-z]{2})|\s+(?=because\b|since\b)")


@dataclass(frozen=True)
class FinalAnswer:
    text: str
    is_marked: bool
    """Whether the writer set it apart. If not, `text` is running text that may end with the answer."""


def final_answer(text: str) -> FinalAnswer:
    """Returns what stands in the last `<answer>` tag, else in the last box or after GSM8K's `####`.

    Reasoning is passed over, so a thought that never ends has no answer, whatever it has tried on the way.
    """
    text = _after_reasoning(text)
    is_tagged = "<answer>" in text
    if is_tagged:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0]
    elif "<reasoning>" in text:
        text = text.partition("</reasoning>")[2]

    marked = _boxes(text) | _after_hashes(text)
    if marked:
        return FinalAnswer(marked[max(marked)].strip(), is_marked=True)
    announcements = list(_ANNOUNCEMENT.finditer(text))
    if announcements and not _RETRACTION.search(text, announcements[-1].start()):
        return FinalAnswer(_END_OF_SENTENCE.split(announcements[-1][1])[0].strip(), is_marked=True)
    return FinalAnswer(_HEADING.sub("", text).strip(), is_marked=is_tagged)


def open_thought(prompt: str) -> str:
    """Returns the mark with which a rendered prompt has opened a thought for the model to continue, or ""."""
    return next((opening for opening in THOUGHTS if prompt.rstrip().endswith(opening)), "")


def _after_reasoning(text: str) -> str:
    for opening, closing in THOUGHTS.items():
        text = text.rpartition(closing)[2]
        text = text.partition(opening)[0]
    return text


def _boxes(text: str) -> dict[int, str]:
    """Maps the position of each `\\boxed{}` to its content. A box that is never closed holds nothing."""
    boxes = {}
    content = ""
    end = None
    for box in _BOX.finditer(text):
        own = box[1] or _up_to_closing_brace(text, box.end())
        is_alternative = end is not None and _OR.fullmatch(text, end, box.start())
        content = f"{content} or {own}" if is_alternative else own
        boxes[box.start()] = content
        end = box.end() + (0 if box[1] else len(own))
    return boxes


def _up_to_closing_brace(text: str, start: int) -> str:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return ""


def _after_hashes(text: str) -> dict[int, str]:
    """Maps the position of each `####` that marks an answer to that answer. Markdown writes headings the same way."""
    answers = {}
    for line in _HASHES.finditer(text):
        content = line[1].strip()
        is_last_line = not text[line.end() :].strip()
        has_digits = any(character.isdigit() for character in content)
        if not content or _NUMBERED_TITLE.match(content):
            continue
        if re.match(r"\W*[^\W\d_]{2}", content) and not content.startswith("\\"):
            is_answer = is_last_line and not has_digits and not _BOX.search(text)
        else:
            is_answer = is_last_line or has_digits
        if is_answer:
            answers[line.start()] = content
    return answers
