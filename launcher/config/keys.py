"""The schema as a flat table of dotted keys."""

import dataclasses
import types
from collections.abc import Iterator
from functools import cache
from typing import Any, Literal, Union, get_args, get_origin

from ftlaunch.config.schema import Config

COMMAND_KEYS = (
    *("run.", "slurm.", "kubernetes.", "notify.", "checkpoint.every_steps", "checkpoint.keep", "checkpoint.mirror"),
    *("hardware.device", "hardware.host_memory_gib"),
    *("recovery.max_restarts", "recovery.hang_seconds", "recovery.restart_command", "recovery.node_wait_seconds"),
)
"""What `ftlaunch run` takes. One that ends in a dot is a whole section."""

Field = dataclasses.Field[Any]


def _walk(section: Any, prefix: str) -> Iterator[tuple[str, Field]]:
    for field in dataclasses.fields(section):
        if dataclasses.is_dataclass(field.type):
            yield from _walk(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field


@cache
def all_keys() -> dict[str, Field]:
    return dict(_walk(Config, ""))


def default_of(field: Field) -> Any:
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def spelled(value: object) -> str:
    """A setting's value as it is typed."""
    return "null" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) in (Union, types.UnionType) else (annotation,)


def choices_of(annotation: Any) -> list[str]:
    return [word for option in alternatives(annotation) if get_origin(option) is Literal for word in get_args(option)]


def describe_type(annotation: Any) -> str:
    names = {int: "a whole number", float: "a number", str: "text", bool: "true or false", type(None): "null"}
    parts = []
    for option in alternatives(annotation):
        if get_origin(option) is Literal:
            parts.append(" | ".join(get_args(option)))
        elif get_origin(option) is list:
            parts.append("a list")
        else:
            parts.append(names.get(option, "a mapping"))
    return " or ".join(parts)


def flatten(tree: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
