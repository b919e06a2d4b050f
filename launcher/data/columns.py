"""What each column holds over a whole file, so that detection does not depend on the order of its rows."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from ftlaunch.data.chat.messages import as_turns
from ftlaunch.data.json_templates import is_code, is_word
from ftlaunch.data.rows import MAX_VALUES, BadRow, Record, plain_name, structured

CONVERSATIONS = (("messages", "conversations", "conversation"), ("contents", "chat", "turns", "dialog", "dialogue"))
Kind = Literal["empty", "text", "number", "bit", "truth", "turns", "objects", "request", "span", "spans", "data"]
"""`objects` may be turns of an unknown form, a `request` has a conversation inside, and SQuAD's answers are `spans`."""
_SHORT_CELLS: dict[str, Kind] = {"": "empty", "true": "truth", "false": "truth"}
_SHORT_CELLS |= dict.fromkeys(["0", "1", "0.0", "1.0"], "bit")
_WRITTEN_OBJECTS = re.compile(r"""\s*\[\s*["']?\{""")
_MOST_COLUMNS = 2000
_SAMPLES = 50
_MOST_VALUES = 32
_LONGEST_VALUE = 40


@dataclass
class Column:
    name: str
    kinds: Counter[Kind] = field(default_factory=Counter)
    samples: list[Any] = field(default_factory=list)
    """The first values that are not empty. They only shape advice."""
    sampled: int = 0
    """Their characters."""
    values: Counter[str] = field(default_factory=Counter)
    """How often each of its first few short values occurs. A column of verdicts or winners has no others."""
    words: int = 0
    """How many cells are text that reads as nothing else."""
    has_codes: bool = False

    @property
    def holds_text(self) -> bool:
        """Whether a cell that reads as a number is text too, as a postal code is. A stray "n/a" does not decide it."""
        return self.has_codes or 10 * self.words > self.kinds.total()

    def mostly(self, *kinds: Kind) -> bool:
        return 2 * sum(self.kinds[kind] for kind in kinds) > self.kinds.total()


def survey(records: Iterable[Record]) -> tuple[dict[str, Column], int]:
    """Returns the columns and the number of rows. A request's keys are columns too, such as `input.messages`."""
    columns: dict[str, Column] = {}
    count = 0
    for record in records:
        count += 1
        if not isinstance(record.columns, BadRow):
            _count(record.columns, "", columns)
    return columns, count


def _count(row: dict[str, Any], prefix: str, columns: dict[str, Column]) -> None:
    for key, value in row.items():
        if (column := columns.get(name := f"{prefix}{key}")) is None:
            if len(columns) >= _MOST_COLUMNS:
                continue
            column = columns[name] = Column(name)
        if (kind := _kind(value)) != "empty":
            column.kinds[kind] += 1
            if kind in ("text", "number", "bit", "truth"):
                _count_value(str(value), column.values)
            if isinstance(value, str) and is_word(value.strip()):
                column.words += 1
                column.has_codes |= is_code(value.strip())
            if len(column.samples) < _SAMPLES and column.sampled < MAX_VALUES:
                column.samples.append(value)
                column.sampled += len(str(value))
        if kind == "request" and not prefix:
            _count(structured(value), f"{key}.", columns)


def _count_value(text: str, values: Counter[str]) -> None:
    if len(text) <= _LONGEST_VALUE and (text in values or len(values) < _MOST_VALUES):
        values[text] += 1


def _kind(value: Any) -> Kind:
    if isinstance(value, str):
        if (text := value.strip())[:1] not in ("[", "{"):
            return "text" if len(text) > 5 else _SHORT_CELLS.get(text.lower(), "text")
    elif not isinstance(value, list | dict):
        return "empty" if value is None else _SHORT_CELLS.get(str(value).lower(), "number")
    try:
        return _structure_kind(value)
    except BadRow:
        return "objects"


def _structure_kind(written: Any) -> Kind:
    value = structured(written)
    first = structured(value[0]) if isinstance(value, list) and value else value
    if isinstance(first, dict) and {"text", "answer_start"} <= first.keys():
        return "spans" if first is not value or isinstance(first["text"], list) else "span"
    if isinstance(value, dict) and any(
        plain_name(str(key)) in (*CONVERSATIONS[0], "contents") and as_turns(item) for key, item in value.items()
    ):
        return "request"
    if as_turns(written):
        return "turns"
    if isinstance(value, str):
        return "objects" if _WRITTEN_OBJECTS.match(value) else "text"
    if isinstance(value, list) and isinstance(first, dict):
        return "objects"
    return "text" if isinstance(written, str) and value else "data" if value else "empty"
