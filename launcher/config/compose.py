"""Layers the recipe, the user's YAML file and the command line into one `Config`."""

import copy
import dataclasses
import re
import warnings
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ftlaunch.common.terminal import command_line
from ftlaunch.common.yaml_limits import check_config_file
from ftlaunch.config.keys import all_keys, flatten
from ftlaunch.config.overrides import Setting, Tree, apply_override, merge, section_of, split_override
from ftlaunch.config.peers.tools import tool_of
from ftlaunch.config.schema import Config
from ftlaunch.config.storing import with_secrets
from ftlaunch.config.validate import build_config
from ftlaunch.findings import Refusal, did_you_mean, refuse

FORMAT = 3
SCIENTIFIC = re.compile(r"^[-+]?[0-9]*\.?[0-9]+[eE][-+]?[0-9]+$")
PACKAGED = Path(str(files("ftlaunch.configs")))


class _Loader(yaml.SafeLoader):
    """Reads `04:00:00` as text and `1e-4` as a number, where YAML 1.1 does the opposite."""


class _Dumper(yaml.SafeDumper):
    """Quotes text that `_Loader` would read as a number."""


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith((":int", ":timestamp"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^[-+]?(0|[1-9][0-9_]*)$"), list("-+0123456789"))
for _side in (_Loader, _Dumper):
    _side.add_implicit_resolver("tag:yaml.org,2002:float", SCIENTIFIC, list("-+0123456789."))


def load_config(words: Sequence[Setting] = (), config_dir: str | None = None, config_name: str | None = None) -> Config:
    folders = [Path(config_dir).resolve(), PACKAGED] if config_dir else [PACKAGED]
    if not folders[0].is_dir():
        raise refuse("config", f"--config-dir {config_dir} is not a folder", "name your YAML file's folder")
    choices, values = _split_group_choices(words, folders)
    user_file = _find_user_file(config_dir, config_name)
    layers = [_read_user_file(user_file, choices)] if user_file else []
    layers += [_read_option(group, name, folders) for group, name in choices.items() if group != "recipe"]
    user: Tree = {}
    for layer in layers:
        merge(user, layer)

    recipe = choices.get("recipe") or str(user.get("recipe") or Config.recipe)
    if "trainer" in user and recipe not in group_options("recipe", folders):
        tree = user  # A stored config names its recipe's class itself.
    else:
        tree = merge(_read_option("recipe", recipe, folders), user)
    tree["recipe"] = recipe
    for word in values:
        apply_override(tree, word)
    return with_secrets(build_config(_interpolate(tree)))


def check_tree(tree: Tree) -> None:
    """Raises `Refusal` as a launch of a file with this content would."""
    build_config(_interpolate(merge(_read_option("recipe", str(tree["recipe"]), [PACKAGED]), copy.deepcopy(tree))))


def load_stored_config(path: Path, words: Sequence[str] = ()) -> Config:
    tree = read_yaml(path)
    for word in words:
        apply_override(tree, word)
    return with_secrets(build_config(tree))


def config_to_yaml(config: Config) -> str:
    return to_yaml({"format": FORMAT, **dataclasses.asdict(config)}, width=120)


def to_yaml(value: Any, **style: Any) -> str:
    return str(yaml.dump(value, Dumper=_Dumper, sort_keys=False, allow_unicode=True, **style))


def group_options(group: str, folders: Sequence[Path] = (PACKAGED,)) -> dict[str, Path]:
    return {file.stem: file for folder in reversed(folders) for file in sorted((folder / group).glob("*.yaml"))}


def _no_such_file(path: Path) -> Refusal:
    near = [each.name for each in path.parent.glob("*.y*ml")]
    return refuse("config", f"there is no file {path}", did_you_mean(path.name, near, "check its path"))


def read_yaml(path: Path) -> Tree:
    if not path.exists():
        raise _no_such_file(path)
    try:
        check_config_file(path)
        tree = yaml.load(path.read_bytes(), _Loader) or {}
    except (yaml.YAMLError, OSError, RecursionError) as problem:
        detail = " ".join(str(problem).replace('in "<byte string>", ', "at ").split())
        fix = "correct the file; put text with `: `, `{` or `\\` in single quotes"
        raise refuse("config", f"cannot read {path}: {detail}", fix) from None
    if not isinstance(tree, dict):
        raise refuse("config", f"{path} does not hold settings", "write lines of the form `key: value`")
    if tree.pop("format", FORMAT) not in range(1, FORMAT + 1):
        raise refuse("config", f"{path} was written by a newer ftlaunch", "upgrade ftlaunch")
    return tree


def _split_group_choices(words: Sequence[Setting], folders: list[Path]) -> tuple[dict[str, str], list[Setting]]:
    choices = {}
    values = []
    for word in words:
        key, text = split_override(word) if isinstance(word, str) else word
        if text and isinstance(text, str) and key.isidentifier() and group_options(key, folders):
            choices[key] = text
        else:
            values.append(word)
    return choices, values


def _read_option(group: str, name: str, folders: list[Path]) -> Tree:
    options = group_options(group, folders)
    if name not in options:
        fix = did_you_mean(name, options, "choose one of them", f"{group}={{}}")
        raise refuse("config", f"there is no {group} {name!r}; there are {', '.join(options)}", fix)
    path = options[name]
    tree = read_yaml(path)
    if "defaults" in tree:
        return _compose_with_hydra(path.parent.parent, None, [f"+{group}={name}"])
    is_global = group == "recipe" or b"@package _global_" in path.read_bytes()
    return tree if is_global else {group: tree}


def _find_user_file(config_dir: str | None, config_name: str | None) -> Path | None:
    name = config_name or "config"
    if not (config_dir or config_name):
        return None
    for folder in [Path(config_dir)] if config_dir else [Path(), PACKAGED]:
        for suffix in ("", ".yaml", ".yml"):
            if (path := folder / f"{name}{suffix}").is_file():
                return path.resolve()
    if not config_name:
        return None  # The folder may only hold groups, such as recipe/.
    if (file := Path(name)).is_absolute():
        raise _no_such_file(file)
    fix = did_you_mean(
        name,
        [file.stem for file in Path(config_dir or ".").glob("*.y*ml")],
        "name its folder with --config-dir",
        "--config-name {}",
    )
    raise refuse("config", f"there is no {name}.yaml in {config_dir or 'this folder'}", fix)


def _read_user_file(path: Path, choices: dict[str, str]) -> Tree:
    tree = read_yaml(path)
    if (tool := tool_of(tree)) and not tree.keys() & {"recipe", "model", "data", "train", "defaults"}:
        fix = f"translate it first: {command_line('ftlaunch', 'import', path, '-o', 'ftlaunch.yaml')}"
        raise refuse("config", f"{path.name} is a config of {tool.name}", fix)
    # Our own defaults always lie underneath, so a list that names only them needs no composing.
    defaults = [entry for entry in tree.pop("defaults", None) or [] if entry not in ("config", "_self_")]
    groups = {
        str(group).removeprefix("override ").lstrip("/"): name
        for entry in defaults
        if isinstance(entry, dict)
        for group, name in entry.items()
    }
    if len(groups) < len(defaults):
        return _compose_with_hydra(path.parent, path.stem, [f"{g}={choices[g]}" for g in groups if g in choices])
    layers: Tree = {}
    for group, name in groups.items():
        if group == "recipe":
            layers["recipe"] = name
        elif group not in choices:
            merge(layers, _read_option(group, str(name), [path.parent, PACKAGED]))
    return merge(layers, tree)


def _compose_with_hydra(folder: Path, name: str | None, overrides: list[str]) -> Tree:
    try:
        with warnings.catch_warnings(action="ignore"), initialize_config_dir(str(folder), version_base="1.3"):
            composed = compose(name, [*overrides, "hydra.searchpath=[pkg://ftlaunch.configs]"])
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, RecursionError) as problem:
        reason = str(problem).splitlines()[0]
        raise refuse("config", f"cannot compose the config in {folder}: {reason}", "correct its `defaults`") from None
    tree: Any = OmegaConf.to_container(composed)
    return dict(tree)


def _interpolate(tree: Tree) -> Tree:
    """Evaluates `${...}` as Hydra does, except in keys that hold users' text."""
    flat = flatten(tree)
    verbatim = tuple(key for key, field in all_keys().items() if field.metadata.get("verbatim"))
    pending = [key for key, value in flat.items() if "${" in str(value) and not key.startswith(verbatim)]
    if not pending:
        return tree
    from hydra.core.utils import setup_globals

    setup_globals()
    scope = OmegaConf.create()
    try:
        for key, value in (flatten(dataclasses.asdict(Config())) | flat).items():
            if key in pending or "${" not in str(value):
                OmegaConf.update(scope, key, value)
        for key in pending:
            value = OmegaConf.select(scope, key)
            section, name = section_of(tree, key)
            section[name] = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
    except (OmegaConfBaseException, ValueError) as problem:
        reason = str(problem).splitlines()[0]
        raise refuse("config", f"cannot evaluate {key}: {reason}", "write `\\${` for the plain characters") from None
    return tree
