"""A peer's config while it is being translated, and the record of what became of each key.

A mapping inside the config can only be read as a `Section`, one key at a time. So the keys that nothing has taken are
known at the end, however deeply they are nested, and are reported.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

_YES = ("true", "yes", "on", "y", "t", "1")
_NO = ("false", "no", "off", "n", "f", "0", "none", "")


class UnreadableKey(ValueError):
    def __init__(self, key: str, problem: str) -> None:
        super().__init__(problem)
        self.key = key


def as_flag(value: Any) -> bool:
    """Reads true and false in every spelling that the tools accept, also in quotes."""
    word = str(value).lower()
    if word not in _YES + _NO:
        raise ValueError(f"{value!r} is neither true nor false")
    return word in _YES


def is_empty(value: Any) -> bool:
    return value in (None, "", [], {})


def is_off(value: Any) -> bool:
    return is_empty(value) or value == 0 or str(value).lower() in _NO


def listed(value: Any) -> list[Any]:
    """Returns a list, from one that is written with commas or from a single value."""
    if isinstance(value, str):
        return [each.strip() for each in value.split(",") if each.strip()]
    if value is None:
        return []
    return list(value) if isinstance(value, list) else [value]


class Section:
    """A mapping of the peer's. `unread` has the keys that have not been taken."""

    def __init__(self, name: str, values: Any, opened: list["Section"]) -> None:
        if not isinstance(values, dict | None):
            raise UnreadableKey(name, f"it takes keys and values, not {values!r}")
        self.name = name
        self._values = {str(key): value for key, value in (values or {}).items()}
        self.unread = dict(self._values)
        self._opened = opened
        opened.append(self)

    def __contains__(self, key: str) -> bool:
        return not is_empty(self._values.get(key))

    def names(self) -> list[str]:
        return list(self._values)

    def is_mapping(self, key: str) -> bool:
        return isinstance(self._values.get(key), dict)

    def take(self, key: str, default: Any = None) -> Any:
        """Takes a plain value, or a list of them."""
        value = _plain(f"{self.name}.{key}", self.take_whole(key))
        return default if value is None else value

    def take_whole(self, key: str) -> Any:
        """Takes a value that is passed on with all that it holds."""
        self.unread.pop(key, None)
        return self._values.get(key)

    def section(self, key: str) -> "Section":
        return Section(f"{self.name}.{key}", self.take_whole(key), self._opened)

    def sections(self, key: str) -> list["Section"]:
        return [Section(f"{self.name}.{key}", each, self._opened) for each in listed(self.take_whole(key))]

    def abandon(self) -> None:
        """Gives up on a mapping that has stopped the import, since its other keys cannot be judged."""
        self.unread.clear()


def _plain(name: str, value: Any) -> Any:
    if any(isinstance(each, dict | list) for each in (value if isinstance(value, list) else [value])):
        raise UnreadableKey(name, "it has no keys of its own")
    return value


@dataclass
class Job:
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
    opened: list[Section] = field(default_factory=list)
    task: str = "sft"
    """Known once the recipe is set, which every table does first."""

    def __getitem__(self, key: str) -> Any:
        """Returns a plain value, or a list of them."""
        return _plain(key, self.values.get(key))

    def __contains__(self, key: str) -> bool:
        return not is_empty(self.values.get(key))

    def flag(self, key: str) -> bool:
        try:
            return as_flag(self[key])
        except ValueError as problem:
            raise UnreadableKey(key, str(problem)) from None

    def section(self, key: str) -> Section:
        return Section(key, self.values.get(key) or None, self.opened)

    def sections(self, key: str, short_form: str = "path") -> list[Section]:
        """Opens a list of mappings. An entry that is only text is the value of its `short_form` key."""
        entries = [{short_form: each} if isinstance(each, str) else each for each in listed(self.values.get(key))]
        return [Section(key, each, self.opened) for each in entries]

    def set(self, ours: str, value: Any, *theirs: str) -> None:
        self.settings[ours] = value
        self.origins[ours] = tuple(dict.fromkeys([*self.origins.get(ours, ()), *theirs]))

    def note(self, key: str, text: str) -> None:
        self.notes[text].append(key)

    def without_effect(self, reason: str, *keys: str) -> None:
        """Notes those of these keys that are in the file: the tool itself passes over them, for this reason."""
        for key in keys:
            if not is_empty(self.given.get(key)):
                self.note(key, f"it does nothing {reason}")

    def differs(self, key: str, how: str) -> None:
        self.differences[how].append(key)

    def stop(self, key: str, why: str, fix: str = "") -> None:
        self.obstacles[why, fix].append(key)
