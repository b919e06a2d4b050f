"""What a peer's key can be to ftlaunch. Each tool's table gives every key one of these rules."""

import fnmatch
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from ftlaunch.config.peers.job import Job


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
    nested_table: Table = field(default_factory=dict)
    """For the nested keys that no function takes, by their dotted names."""
    ignores_unknown_keys: bool = False
    meaningful_nulls: frozenset[str] = frozenset()
    """Keys for which null is a value, and does not ask for the default."""

    def rule_for(self, key: str) -> Rule | None:
        return find_rule(self.table, key)

    @cached_property
    def readers(self) -> list[Callable[[Job], None]]:
        """The table's functions in their order, without those whose keys an earlier entry has taken."""
        rules = (self.rule_for(keys.split()[0]) for keys in self.table)
        return list(dict.fromkeys(rule.function for rule in rules if isinstance(rule, Read)))


def find_rule(table: Table, key: str) -> Rule | None:
    return next((rule for keys, rule in table.items() if _pattern(keys).match(key)), None)


@cache
def _pattern(keys: str) -> re.Pattern[str]:
    return re.compile("|".join(map(fnmatch.translate, keys.split())))


def decided(what: str, ours: str = "") -> Noted:
    return Noted(f"the plan now decides {what}", ours)
