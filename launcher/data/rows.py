"""What every reader yields, and the limits that it enforces."""

import ast
import json
import math
import re
import warnings
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
MAX_ROW_CHARACTERS = 4_000_000
MAX_NESTING = 64
MAX_VALUES = 250_000
"""Parsed, a value can take a hundred times the memory of its text."""
MAX_MESSAGES = 1000
"""Finding each answer renders the conversation up to it, so the time grows with the square of this."""
TOO_LARGE = f"is longer than the limit of {MAX_ROW_CHARACTERS:,} characters"
TOO_MANY_VALUES = f"has more than the limit of {MAX_VALUES:,} values"
TOO_DEEP = f"is nested deeper than the limit of {MAX_NESTING} levels"
# A string that is never closed matches too, or each of its escaped quotes would start a new search.
_STRING = r"""'(?:[^'\\]++|\\.)*+'?|"(?:[^"\\]++|\\.)*+"?"""
# numpy leaves the commas out of an array that it prints, and wraps inner ones. Strings are matched to be passed over.
_NUMPY = re.compile(rf"({_STRING})|(\}}\s+(?=\{{))|\barray\(|,\s*dtype=[^()]*\)")


class BadRow(Exception):
    """A row that cannot be used. `problem` completes "the row ..."; rows with the same one are reported together."""

    def __init__(self, problem: str, fix: str = "correct them", detail: str = "") -> None:
        super().__init__(problem)
        self.problem = problem
        self.fix = fix
        self.detail = detail


class Record(NamedTuple):
    """One row of a file."""

    line: int
    """Where it begins, counted from 1. Messages name it."""
    columns: dict[str, Any] | BadRow
    """Its cells by column, each a value that JSON could hold; or why it cannot be read."""


class Number(float):
    """A JSON number that remembers its spelling, so that `1.10` is learned as `1.10`."""

    text: str

    def __new__(cls, text: str) -> "Number":
        number = super().__new__(cls, text)
        number.text = text
        return number


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """A column's name without the differences that people do not mean: case, and spaces for underscores."""
    return "_".join(name.casefold().replace("-", " ").split())


def snake_name(name: str) -> str:
    """Like `plain_name`, and with the words of `camelCase` apart."""
    return plain_name(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))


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


def structured(value: Any) -> Any:
    """A list or object, also where a cell holds it as JSON or as Python or numpy print it. All else is unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if has_too_many_values(value):
        raise BadRow(TOO_MANY_VALUES)
    for parse in (json.loads, _python_value):
        try:
            parsed = parse(value.strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        if isinstance(parsed, list | dict):
            if too_deep(parsed):
                raise BadRow(TOO_DEEP)
            return parsed
    return value


def _python_value(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # About escapes in text that turns out not to be Python.
        return ast.literal_eval(_NUMPY.sub(lambda match: match[1] or ("}," if match[2] else ""), text))


def has_too_many_values(text: str, limit: int = MAX_VALUES) -> bool:
    """Counts in JSON's text, or Python's, without parsing it."""

    def count(part: str) -> int:
        return part.count(",") + part.count("[") + part.count("{")

    return len(text) > limit and count(text) > limit and count(re.sub(_STRING, "", text)) > limit


def leading(items: Iterable[T], count: int, size: Callable[[T], int]) -> list[T]:
    """The first `count` items; fewer where together they are as large as the largest row."""
    taken = []
    total = 0
    for item in islice(items, count):
        taken.append(item)
        if (total := total + size(item)) > MAX_ROW_CHARACTERS:
            break
    return taken


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return False
    return True
