"""What a peer's key can be to ftlaunch. Each tool's table gives every key one of these rules."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any


@dataclass
class Job:
    """A peer's config while it is being translated."""

    file: Path
    given: dict[str, Any]
    values: dict[str, Any]
    """The given ones, over the tool's defaults."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Ours, by dotted key."""
    origins: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For each of ours, the peer's keys that it comes from."""
    notes: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    differences: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    obstacles: dict[tuple[str, str], list[str]] = field(default_factory=lambda: defaultdict(list))

    def __getitem__(self, key: str) -> Any:
        return self.values.get(key)

    def set(self, ours: str, value: Any, *theirs: str) -> None:
        self.settings[ours], self.origins[ours] = value, theirs

    def note(self, key: str, text: str) -> None:
        self.notes[text].append(key)

    def differs(self, key: str, how: str) -> None:
        self.differences[how].append(key)

    def stop(self, key: str, why: str, fix: str = "") -> None:
        self.obstacles[why, fix].append(key)


@dataclass(frozen=True)
class Same:
    """The same setting under our name."""

    ours: str
    convert: Callable[[Any], Any] = lambda value: value


@dataclass(frozen=True)
class Read:
    """Read by a function, together with other keys. It runs once, whether or not they are given."""

    function: Callable[[Job], None]
    ours: str


@dataclass(frozen=True)
class Noted:
    """It changes nothing that is learned."""

    text: str
    ours: str = ""
    """The key that overrules what ftlaunch does instead."""


@dataclass(frozen=True)
class Differs:
    how: str
    unless: tuple[Any, ...] = (False,)
    """Values with which nothing differs."""
    ours: str = ""


@dataclass(frozen=True)
class Stops:
    lacks: str
    unless: tuple[Any, ...] = (False,)


Rule = Same | Read | Noted | Differs | Stops
Table = Mapping[str, Rule]
"""Each entry has one or more keys, with spaces between them. A key may have a `*`; the first match counts."""


@dataclass(frozen=True, kw_only=True)
class Tool:
    name: str
    telling_keys: frozenset[str]
    """Keys that mark a file as this tool's."""
    defaults: Callable[[Mapping[str, Any], Path], Mapping[str, Any]]
    table: Table
    ignores_unknown_keys: bool = False

    def rule_for(self, key: str) -> Rule | None:
        rules = (rule for keys, rule in self.table.items() if any(fnmatchcase(key, each) for each in keys.split()))
        return next(rules, None)


def decided(what: str, ours: str = "") -> Noted:
    return Noted(f"the plan now decides {what}", ours)


def listed(value: Any) -> list[Any]:
    """A list, from one that is written with commas or from a single value."""
    if isinstance(value, str):
        return [each.strip() for each in value.split(",") if each.strip()]
    return [] if value is None else list(value) if isinstance(value, list) else [value]
