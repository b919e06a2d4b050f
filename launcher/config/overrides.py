"""`KEY=VALUE` words, read with Hydra's grammar except where the key takes text."""

import itertools
import re
from collections.abc import Iterable
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException

from ftlaunch.config.keys import all_keys, alternatives, flatten
from ftlaunch.findings import refuse

Tree = dict[str, Any]
Setting = str | tuple[str, Any]
"""A `KEY=VALUE` word, or a dotted key with its value from Python."""


def split_override(word: str) -> tuple[str, str | None]:
    """The key without Hydra's `+` or `~`, and the value's text: None for `~key`, which restores the default."""
    key, equals, text = word.partition("=")
    if key.startswith("~"):
        return key[1:], None
    if not equals or not key:
        fix = "quote a value that has spaces in it; name a data file with data.path= or data.eval_path="
        raise refuse("config", f"{word!r} is not of the form KEY=VALUE", fix)
    return key.lstrip("+"), text


def keys_set_by(words: Iterable[str]) -> set[str]:
    """Returns the dotted keys that these words set, also where they set them to what they were."""
    tree: Tree = {}
    for word in words:
        apply_override(tree, word)
    return set(flatten(tree))


def section_of(tree: Tree, key: str) -> tuple[Tree, str]:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(tree.get(section), dict):
            tree[section] = {}
        tree = tree[section]
    return tree, name


def apply_override(tree: Tree, setting: Setting) -> None:
    key, value = split_override(setting) if isinstance(setting, str) else setting
    tree, name = section_of(tree, key)
    if isinstance(setting, str) and value is None:
        tree.pop(name, None)
    elif isinstance(value, str) and (isinstance(setting, str) or not _takes_only_text(key)):
        merge(tree, {name: _parse_value(key, value)})
    else:
        merge(tree, {name: value})


def _takes_only_text(key: str) -> bool:
    field = all_keys().get(key)
    return field.type in (str, str | None) if field else key.startswith("tokenizer.template_args.")


def merge(tree: Tree, changes: Tree) -> Tree:
    for name, value in changes.items():
        if isinstance(value, dict) and isinstance(tree.get(name), dict):
            merge(tree[name], value)
        else:
            tree[name] = value
    return tree


def expand_sweeps(words: list[str]) -> list[list[str]]:
    """One list of overrides for each run of a `--multirun`."""
    choices = []
    for word in words:
        key, text = split_override(word)
        parsed = _hydra_parse(text) if text else None
        # In a template, "Q: {question}, in short" is one value; Hydra's grammar rejects it, so it stays whole.
        sweep = parsed and parsed.is_discrete_sweep()
        choices.append([f"{key}={value}" for value in parsed.sweep_string_iterator()] if parsed and sweep else [word])
    return [list(combination) for combination in itertools.product(*choices)]


def _hydra_parse(text: str) -> Override | None:
    try:
        return OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return None


def _parse_value(key: str, text: str) -> Any:
    field = all_keys().get(key)
    options = alternatives(field.type) if field else ()
    takes_list = any(get_origin(option) is list for option in options)
    if takes_list and text.startswith("[") and text.endswith("]"):
        parsed = _hydra_parse(text)
        # Hydra wants quotes around `<tool>` and the like; a plain split reads them without.
        return parsed.value() if parsed else [_unquote(item.strip()) for item in text[1:-1].split(",")]
    if (
        takes_list
        and key in ("grpo.rewards", "grpo.tools", "lora.target_modules", "track.to")
        and "," in text
        and "{" not in text
    ):
        return [item.strip() for item in text.split(",")]
    if str in options:
        return None if text in ("null", "") and type(None) in options else _unquote(text)
    parsed = _hydra_parse(text)
    if parsed and parsed.is_sweep_override():
        if takes_list:
            return [_parse_value("", item) for item in text.split(",")]
        point = f"for one number, write {text.replace(',', '.')}; or " if re.fullmatch(r"0,\d+", text) else ""
        raise refuse("config", f"{key}={text} names several values", f"{point}add --multirun to try each in turn")
    return parsed.value() if parsed else text


def _unquote(text: str) -> str:
    """Takes off the second layer of quotes that Hydra's users type."""
    if len(text) >= 2 and text[0] == text[-1] and text[0] in "'\"" and (parsed := _hydra_parse(text)):
        return text if parsed.is_sweep_override() else str(parsed.value())
    return text
