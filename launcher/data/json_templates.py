"""Fills a template that is JSON, such as `{"who": "{who}", "amount": {amount}}`, so that the result is valid JSON."""

import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

from ftlaunch.data.rows import as_text, structured

Place = Literal["outside", "string", "value", "text"]
"""Where a field stands: outside the JSON, within one of its strings, or as a value: of any type, or always text."""

_FIELD = "\N{OBJECT REPLACEMENT CHARACTER}"
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"', re.DOTALL)
_JSON_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?")


@lru_cache(maxsize=64)
def json_template(texts: tuple[str, ...]) -> tuple[tuple[str, ...], tuple[Place, ...]] | None:
    """Returns a template's fixed texts and the place of each field between them; None if it holds no JSON.

    Text may surround the JSON, as a code fence does. A line break within one of its strings is escaped.
    """
    template = _FIELD.join(texts)
    found = re.search(r'(\{\s*"|\[\s*[{"]).*[}\]]', template, re.DOTALL)
    if not found:
        return None
    body = _STRING.sub(lambda string: string[0].replace("\n", "\\n"), found[0])
    try:
        json.loads(body.replace(_FIELD, "0"))
    except ValueError:
        return None

    before = template[: found.start()]
    after = template[found.end() :]
    strings = [range(*string.span()) for string in _STRING.finditer(body)]
    places: list[Place] = ["outside"] * before.count(_FIELD)
    for field in re.finditer(_FIELD, body):
        places.append("string" if any(field.start() in string for string in strings) else "value")
    places += ["outside"] * after.count(_FIELD)
    return tuple((before + body + after).split(_FIELD)), tuple(places)


def json_texts(values: Sequence[Any], places: Sequence[Place]) -> list[str]:
    """Writes each cell as its place needs it."""
    writers = {"outside": as_text, "string": _within_string, "value": _as_value, "text": _as_text_value}
    return [writers[place](value) for value, place in zip(values, places, strict=True)]


def is_code(text: str) -> bool:
    """Says whether a cell has digits that would lose their leading zero as a number."""
    return len(text) > 1 and text[0] == "0" and text.isdecimal()


def is_word(text: str) -> bool:
    """Says whether a cell can only be a string in JSON."""
    return not (_JSON_NUMBER.fullmatch(text) or text.lower() in ("true", "false", "null", "") or text[0] in "[{")


def _as_text_value(value: Any) -> str:
    written = _as_value(value)
    return f'"{written}"' if _JSON_NUMBER.fullmatch(written) else written


def _within_string(value: Any) -> str:
    return json.dumps(as_text(value), ensure_ascii=False)[1:-1]


def _as_value(value: Any) -> str:
    """A number keeps its spelling, an empty cell is null, and text that is no JSON value becomes a string."""
    text = as_text(value).strip()
    if _JSON_NUMBER.fullmatch(text):
        return text
    if text.lower() in ("true", "false", "null", ""):
        return text.lower() or "null"
    if _STRING.fullmatch(text):
        try:
            return json.dumps(json.loads(text), ensure_ascii=False)
        except ValueError:
            pass
    return json.dumps(structured(text), ensure_ascii=False, default=str)
