"""Streams rows from JSON in any of its usual layouts, whatever the file is called."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

from ftlaunch.data.readers.text_files import bounded_lines
from ftlaunch.data.rows import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    MAX_VALUES,
    TOO_DEEP,
    TOO_LARGE,
    TOO_MANY_VALUES,
    BadRow,
    Number,
    Record,
    has_too_many_values,
    too_deep,
)
from ftlaunch.findings import Refusal, refuse

# An object that wraps all the rows, as in {"data": [...]}, has to be parsed in one piece.
MAX_WRAPPER_CHARACTERS = 64_000_000
MAX_WRAPPER_VALUES = 5_000_000
_DECODER = json.JSONDecoder(parse_float=Number, strict=False)
_GAP = re.compile(r"[\s,\ufeff\x1a]*")
_PROMPT_KEYS = ("prompt", "question")  # An object with one is a row, whatever lists it has.
_PADDING = " \t\n\ufeff\x1a"


class UnreadRow(BadRow):
    """A bad row with what the file has in its place, which `predict` hands back."""

    written: Any = None


def _unread(bad: BadRow, written: Any) -> UnreadRow:
    unread = UnreadRow(bad.problem, bad.fix, bad.detail)
    unread.written = written
    return unread


def json_records(file: IO[str], name: str) -> Iterator[Record]:
    by_line = _is_line_delimited(file)
    file.seek(0)
    return _read_lines(file) if by_line else _Stream(file, name).records()


def _is_line_delimited(file: IO[str]) -> bool:
    lines = list(islice((line for line in bounded_lines(file) if line is None or line.strip(_PADDING)), 20))
    if len(lines) < 2:
        return False
    first = (lines[0] or "").strip(_PADDING)
    if first.startswith("["):
        return _is_turns(_parse(first))
    return first != "{" and any(line and line[0] == "{" and _is_row(_parse(line)) for line in lines)


def _is_row(parsed: Any) -> bool:
    return isinstance(parsed, dict) or (isinstance(parsed, BadRow) and parsed.problem == TOO_MANY_VALUES)


def _parse(line: str) -> Any:
    if has_too_many_values(line):
        return BadRow(TOO_MANY_VALUES)
    try:
        return _DECODER.decode(line.strip(_PADDING).removesuffix(","))
    except json.JSONDecodeError as failure:
        return BadRow("is not valid JSON", detail=f"{failure.msg.removesuffix(' at')} at column {failure.colno}")
    except ValueError as failure:
        return BadRow("is not valid JSON", detail=str(failure).partition(";")[0])
    except RecursionError:
        return BadRow(TOO_DEEP)


def _read_lines(file: IO[str]) -> Iterator[Record]:
    for number, line in enumerate(bounded_lines(file), 1):
        if line is None:
            yield Record(number, BadRow(TOO_LARGE))
        elif row := _plain_row(line):
            yield Record(number, row)
        elif line.strip(_PADDING):
            value = _parse(line)
            deep = isinstance(value, dict | list) and _may_be_deep(line) and too_deep(value)
            value = BadRow(TOO_DEEP) if deep else value
            yield _record(number, _unread(value, line.rstrip("\n")) if isinstance(value, BadRow) else value)


def _plain_row(line: str) -> dict[str, Any] | None:
    """The row on a line that holds a shallow object and nothing else, as nearly all do, in half the time."""
    if line[0] != "{" or len(line) > MAX_VALUES or _may_be_deep(line):
        return None
    try:
        row, end = _DECODER.raw_decode(line)
    except ValueError:
        return None
    return row if line[end:] in ("\n", "") else None


def _may_be_deep(text: str) -> bool:
    return text.count("{") + text.count("[") > MAX_NESTING


def _is_turns(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first or first.get("type") in ("human", "system"))


def _record(line: int, value: Any) -> Record:
    if isinstance(value, dict | BadRow):
        return Record(line, value)
    if isinstance(value, str):
        return Record(line, {"text": value})
    if _is_turns(value):
        return Record(line, {"messages": value})
    return Record(line, _unread(BadRow("is not a JSON object", 'write each row as {"column": "value", ...}'), value))


def _squad_rows(item: Any) -> list[Any]:
    """A row for each question in an article of SQuAD's own file. Anything else is one row as it is."""
    try:
        return [
            {"context": each["context"], **question} for each in item["paragraphs"] for question in each["qas"]
        ] or [item]
    except (KeyError, TypeError):
        return [item]


def _unwrapped(value: Any) -> list[Any]:
    """The rows of a file whose only value is `value`."""
    if not isinstance(value, dict) or not value or any(isinstance(value.get(key), str) for key in _PROMPT_KEYS):
        return [value]
    if isinstance(ids := value.get("input_ids"), list) and ids and isinstance(ids[0], int):
        return [value]  # One row of tokens, and not a column.
    lists = [item for item in value.values() if isinstance(item, list) and item]
    tables = [item for item in lists if isinstance(item[0], dict)]
    if len(tables) == 1 and not _is_turns(tables[0]):
        return [row for item in tables[0] for row in _squad_rows(item)]
    if not tables and len(lists) == len(value) and len({len(item) for item in lists}) == 1:
        return [dict(zip(value, cells, strict=True)) for cells in zip(*lists, strict=True)]
    if all(isinstance(column, dict) and column and all(map(str.isdigit, column)) for column in value.values()):
        # pandas' default layout: {column: {row number: cell}}.
        return [{name: column.get(key) for name, column in value.items()} for key in next(iter(value.values()))]
    return [value]


class _Stream:
    """Reads arrays of rows, or objects that span lines, holding about one row at a time."""

    def __init__(self, file: IO[str], name: str) -> None:
        self.file = file
        self.name = name
        self.buffer = ""
        self.at = 0
        self.line = 1

    def records(self) -> Iterator[Record]:
        first = True
        while opening := self._peek():
            if opening == "[":
                yield from self._array()
            else:
                line = self.line
                value = self._value(MAX_WRAPPER_CHARACTERS, MAX_WRAPPER_VALUES) if first else self._value()
                for row in _unwrapped(value) if first and not self._peek() else [value]:
                    yield self._checked(line, row)
            first = False

    def _array(self) -> Iterator[Record]:
        self.at += 1
        while (following := self._peek()) != "]":
            if not following:
                raise self._broken(self.line, "ends before its array is closed, so it may have been cut short")
            line = self.line
            yield self._checked(line, self._value())
        self.at += 1

    @staticmethod
    def _checked(line: int, value: Any) -> Record:
        return _record(line, BadRow(TOO_DEEP) if isinstance(value, dict | list) and too_deep(value) else value)

    def _peek(self) -> str:
        while True:
            gap = _GAP.match(self.buffer, self.at)
            self._advance(gap.end() if gap else self.at)
            if self.at < len(self.buffer) or not self._fill():
                return self.buffer[self.at : self.at + 1]

    def _value(self, limit: int = MAX_ROW_CHARACTERS, values: int = MAX_VALUES) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self.buffer, self.at)
            except json.JSONDecodeError as failure:
                unfinished = failure.msg.startswith("Unterminated") or failure.pos > len(self.buffer) - 16
                if unfinished and len(self.buffer) - self.at > limit:
                    raise self._broken(self.line, f"has a value over the limit of {limit:,} characters") from None
                if unfinished and has_too_many_values(self.buffer[self.at :], values):
                    raise self._broken(self.line, f"has more than the limit of {values:,} values") from None
                if unfinished and self._fill():
                    continue
                line = self.line + self.buffer.count("\n", self.at, failure.pos)
                raise self._broken(line, f"is not valid JSON: {failure.msg.removesuffix(' at')}") from None
            except RecursionError:
                raise self._broken(self.line, TOO_DEEP) from None
            self._advance(end)
            return value

    def _advance(self, to: int) -> None:
        self.line += self.buffer.count("\n", self.at, to)
        self.at = to

    def _fill(self) -> bool:
        # Doubling keeps the repeated parsing of one large value linear.
        block = self.file.read(max(1 << 18, len(self.buffer) - self.at))
        if block:
            self.buffer = self.buffer[self.at :] + block
            self.at = 0
        return bool(block)

    def _broken(self, line: int, problem: str) -> Refusal:
        return refuse(
            "data_format",
            f"{self.name} line {line} {problem}",
            "correct the file, or save it as JSONL (one object per line), whose bad rows can be skipped",
        )
