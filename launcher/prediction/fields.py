"""The columns that `predict` adds for the fields of answers that are JSON objects."""

import json
from collections.abc import Collection
from typing import Any

from ftlaunch.data.rows import plain_name
from ftlaunch.evaluation.json_answers import Schema, parsed

KINDS: dict[frozenset[str], type] = {
    frozenset(["integer"]): int,
    frozenset(["number"]): float,
    frozenset(["boolean"]): bool,
}
LARGEST_INTEGER = 2**63 - 1
LARGEST_EXACT_FLOAT = 2**53


class FieldColumns:
    """A column is named after its field, or `predicted_FIELD` where that name is taken.

    Attributes:
        types: Of each column, by its name. Lists, objects and fields of several types are JSON text.
    """

    def __init__(self, schema: Schema | None, taken: Collection[str]) -> None:
        fields = schema.get("properties", {}) if isinstance(schema, dict) else {}
        own = set(map(plain_name, taken))
        self._names = {field: f"predicted_{field}" if plain_name(field) in own else field for field in fields}
        self.types = {self._names[field]: KINDS.get(_types_of(part), str) for field, part in fields.items()}

    def cells(self, answer: str | None) -> dict[str, Any]:
        found = (self._names and parsed(answer or "")) or {}
        for field, name in self._names.items():
            if self.types[name] is str and isinstance(found.get(field), float):  # Version 1.10 is not 1.1.
                found[field] = parsed(answer or "", as_spelled=True)[field]
        return {name: _cell(found.get(field), self.types[name]) for field, name in self._names.items()}


def _types_of(schema: Any) -> frozenset[str]:
    """Returns the JSON types that a field may have besides null."""
    if not isinstance(schema, dict):
        return frozenset(["any"])
    if "anyOf" in schema:
        return frozenset().union(*map(_types_of, schema["anyOf"]))
    named = schema.get("type", "any")
    return frozenset([named] if isinstance(named, str) else named) - {"null"}


def _cell(value: Any, kind: type) -> Any:
    """Returns a field's value for a column of this type, or None where it does not fit. `prediction` still has it."""
    if value is None:
        return None
    if kind is str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if kind is bool:
        return value if isinstance(value, bool) else None
    if type(value) not in (int, float):
        return None
    if kind is int:
        return int(value) if abs(value) <= LARGEST_INTEGER and value == int(value) else None
    return value if isinstance(value, float) or abs(value) <= LARGEST_EXACT_FLOAT else None
