"""A cell's value in formats that lack its type. No digit is lost on the way."""

import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from ftlaunch.data.rows import BadRow, Number, as_text

FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)(e[+-]?\d+)?%?|[+-]", re.IGNORECASE)


@dataclass(frozen=True)
class SheetValue:
    """A workbook's number, date or truth value, with the way that it is shown."""

    value: Any
    shown: str
    number_format: str


def plain(value: Any) -> Any:
    return value.value if isinstance(value, SheetValue) else value


def to_text(value: Any) -> str:
    if isinstance(value, SheetValue):
        return _sheet_text(value)
    if isinstance(value, dict | list | tuple):
        return to_json(value, keeps_nan=True)
    try:
        return as_text(value)
    except BadRow:  # Bytes that are no text.
        return str(value.hex())


def _sheet_text(cell: SheetValue) -> str:
    """As it is shown, like the id 00042, unless that would round it."""
    if type(cell.value) not in (int, float):
        return cell.shown
    is_exact = not cell.shown.endswith("%") and Decimal(cell.shown) == Decimal(repr(cell.value))
    return cell.shown if is_exact else repr(cell.value)


def to_json(value: Any, keeps_nan: bool) -> str:
    """Unlike `json.dumps`, it keeps a number's spelling. JSON has no NaN, so that is null unless `keeps_nan`."""
    if isinstance(value, dict):
        pairs = (f"{to_json(str(key), keeps_nan)}: {to_json(each, keeps_nan)}" for key, each in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(to_json(each, keeps_nan) for each in value) + "]"
    if isinstance(value, Number | Decimal):
        return as_text(value)
    if isinstance(value, float) and not math.isfinite(value) and not keeps_nan:
        return "null" if math.isnan(value) else f'"{value}"'
    if isinstance(plain(value), str | int | float | None):
        return json.dumps(plain(value), ensure_ascii=False)
    return json.dumps(to_text(value), ensure_ascii=False)


def inert(answer: Any) -> str:
    """The model's text for a CSV file. A leading apostrophe keeps a spreadsheet from running it as a formula."""
    text = to_text(answer)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text.strip()) else text
