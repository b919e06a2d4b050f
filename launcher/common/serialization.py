"""Dataclasses to and from JSON."""

import json
from dataclasses import asdict
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from ftlaunch.common.files import atomic_write

T = TypeVar("T")


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=lambda each: str(each) if isinstance(each, Path) else asdict(each))


def from_json(kind: type[T], value: Any) -> T:
    """Rebuilds nested dataclasses, or raises `ValueError`. Unknown fields are ignored, missing ones take defaults."""
    rebuilt: T = type_adapter(kind).validate_python(value)  # type: ignore[arg-type]
    return rebuilt


@cache
def type_adapter(kind: Any) -> Any:
    from pydantic import TypeAdapter  # It takes 0.15 s to import.

    return TypeAdapter(kind)


def write_json(path: Path, value: Any) -> None:
    atomic_write(path, to_json(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())
