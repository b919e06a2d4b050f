"""Which columns a `fix` may suggest. Advice is followed as typed, so it never names ids, worse answers or wrappers."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from ftlaunch.data.columns import Column
from ftlaunch.data.rows import as_text, snake_name, structured

METADATA = re.compile(r"(^|_)(id|idx|index|url|timestamp|date|source|meta|metadata|title|author|lang|language|path)$")
_BOOKKEEPING = re.compile(r"(^|_)(ids|uu?id|guid|key|hash|time|at|split|model|version|f(ile)?_?name)$|^unnamed|^__")
_WORSE = re.compile(
    r"reject|(dis|non_?|un|not_|less_)prefer|(^|_)(worse|worst|bad|wrong|incorrect|neg|negative|los(er|ing)|distractor)"
)
_JUDGEMENT = re.compile(r"winner|better|prefer|choice|(scores?|ratings?)(_?[ab012])?$|rank|votes?$|reward|^labels$")
_CODE = re.compile(r"(?=.*\d)[\w:#/.-]+")
_WRAPPING_KEYS = ("text", "value", "content", "answer", "response", "output", "message", "parts")


def _is_id(column: Column) -> bool:
    """Whether the values are codes that never repeat, or numbers that only grow."""
    texts = [as_text(value) for value in column.samples if isinstance(value, str | int)]
    if len(set(texts)) < len(column.samples) or not texts or not all(map(_CODE.fullmatch, texts)):
        return False
    if all(text.isdecimal() and len(text) < 20 for text in texts):
        return len(texts) > 1 and all(int(before) < int(after) for before, after in pairwise(texts))
    return not any(re.fullmatch(r"[\d./-]+", text) for text in texts)


def is_content(column: Column) -> bool:
    """Whether a column may hold something for a model to read or write."""
    name = snake_name(column.name)
    return (
        bool(column.samples)
        and not any(each.search(name) for each in (METADATA, _BOOKKEEPING, _WORSE))
        and not _is_id(column)
    )


def is_judgement(column: Column) -> bool:
    return bool(_JUDGEMENT.search(snake_name(column.name)))


def suggestions(columns: Iterable[Column]) -> list[str]:
    """The columns, or paths into them, that are safe to suggest as a prompt or an answer."""
    columns = list(columns)
    safe = [column for column in columns if is_content(column) and len(column.name) < 40]
    if any(map(is_judgement, columns)):
        # Of "answer_a" and "answer_b" beside a verdict, either is the worse one in some rows.
        stems = {column.name: re.sub(r"(_[a-z]|_?\d)$", "", snake_name(column.name)) for column in safe}
        counts = Counter(stems.values())
        if max(counts.values(), default=0) > 1:
            safe = [each for each in safe if counts[stems[each.name]] == 1 and not is_judgement(each)]
            safe = [each for each in safe if not each.mostly("number", "bit", "truth")]
    return [text_path(column) for column in safe]


def text_path(column: Column) -> str:
    """The column's name, followed by the way to its text where its cells only wrap some."""
    paths = (_path(structured(value)) for value in ([] if column.mostly("turns") else column.samples))
    return column.name + (next((path for path in paths if path is not None), None) or "")


def _path(value: Any) -> str | None:
    if isinstance(value, str):
        return ""
    steps: list[tuple[str, Any]] = []
    if isinstance(value, list):
        steps = [("[0]", value[0] if value else "")]
    elif isinstance(value, dict):
        steps = [(f".{key}", value[key]) for key in _WRAPPING_KEYS if key in value]
    return next((step + rest for step, item in steps if (rest := _path(item)) is not None), None)
