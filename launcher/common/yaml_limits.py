"""Refuses YAML whose aliases stand for far more than the file holds, before anything walks through it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

MOST_NODES = 100_000
MOST_CHARACTERS = 64_000_000


def check_config_file(path: Path) -> None:
    """Checks a file, and those that its `defaults` would make Hydra load. Raises `yaml.YAMLError`."""
    files = [path.resolve()]
    for file in files:
        _check_aliases(text := file.read_bytes())
        tree = yaml.load(text, yaml.BaseLoader) if b"defaults" in text else None
        for name in _named(tree.get("defaults") if isinstance(tree, dict) else None):
            near = (folder / f"{name.removesuffix('.yaml')}.yaml" for folder in (file.parent, *path.parents[:2]))
            files += {each.resolve() for each in near if each.is_file()}.difference(files)


def _named(entry: Any, group: str = "") -> Iterator[str]:
    if isinstance(entry, str):
        yield re.sub(r"@[^/]*|\b(override|optional) ", "", f"{group}/{entry}").lstrip("/")
    elif isinstance(entry, list):
        for item in entry:
            yield from _named(item, group)
    elif isinstance(entry, dict):
        for key, item in entry.items():
            yield from _named(item, key)


def _check_aliases(text: bytes) -> None:
    """Adds up sizes as it parses, so it never builds what it refuses."""
    anchored: dict[str | None, tuple[int, int]] = {}
    unclosed: list[tuple[str | None, int, int]] = []
    nodes = characters = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, nodes, characters))
            anchored[event.anchor] = MOST_NODES + 1, 0  # Until it is closed, an alias of it is endless.
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = unclosed.pop()
            anchored[anchor] = nodes - nodes_before, characters - characters_before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = 1, len(event.value)
            nodes = nodes + 1
            characters = characters + len(event.value)
        elif isinstance(event, yaml.AliasEvent):
            more_nodes, more_characters = anchored.get(event.anchor, (0, 0))
            nodes = nodes + more_nodes
            characters = characters + more_characters
            if nodes > MOST_NODES or characters > MOST_CHARACTERS:
                limits = f"{MOST_NODES:,} values or {MOST_CHARACTERS:,} characters"
                raise yaml.YAMLError(f"its aliases, such as *{event.anchor}, expand to more than {limits}")
