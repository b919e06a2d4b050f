"""Small files that are whole or absent, and dataclasses to and from JSON."""

import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import xxhash

from ftlaunch.config.keys import alternatives
from ftlaunch.processes.system import rename

T = TypeVar("T")


def write_whole(path: Path, text: str) -> None:
    aside = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with aside.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        rename(aside, path)
    finally:
        aside.unlink(missing_ok=True)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def to_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, default=dataclasses.asdict)


def write_json(path: Path, value: Any) -> None:
    write_whole(path, to_json(value, indent=2) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def from_json(kind: type[T], value: Any) -> T:
    """Rebuilds nested dataclasses. Unknown fields are ignored and missing ones take their defaults."""
    rebuilt: T = _rebuild(kind, value)
    return rebuilt


def _rebuild(annotation: Any, value: Any) -> Any:
    for option in alternatives(annotation):
        if isinstance(option, type) and dataclasses.is_dataclass(option) and isinstance(value, dict):
            fields = (field for field in dataclasses.fields(option) if field.name in value)
            return option(**{field.name: _rebuild(field.type, value[field.name]) for field in fields})
        if get_origin(option) is list and isinstance(value, list):
            return [_rebuild(get_args(option)[0], item) for item in value]
    return value
