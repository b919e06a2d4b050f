"""What every reader yields, and the limits that it enforces."""

import json
import math
from dataclasses import dataclass
from typing import Any

MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_MESSAGES = 1000
"""Finding each answer renders the conversation up to it, so the time grows with the square of this."""
TOO_LARGE = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """A row that cannot be used. `problem` completes "the row ..."; rows with the same one are reported together."""

    def __init__(self, problem: str, fix: str = "correct them", detail: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        self.detail = detail


@dataclass(frozen=True, slots=True)
class Record:
    line: int
    columns: dict[str, Any] | BadRow


class Number(float):
    """A JSON number that remembers its spelling, so that `1.10` is learned as `1.10`."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


def plain_name(name: str) -> str:
    """A column's name without the differences that people do not mean: case, and spaces for underscores."""
    return "_".join(name.casefold().replace("-", " ").split())


def as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Number):
        return value.text
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise BadRow("holds binary data where text belongs", "choose a text column") from None
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
