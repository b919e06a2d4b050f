"""A config as it is stored and compared: without its secrets."""

from collections.abc import Callable
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Any

from ftlaunch.common.secrets import anonymous, concealed, concealed_whole, lacks_a_secret, remember_secret, revealed
from ftlaunch.config.keys import flatten
from ftlaunch.config.schema import Config, NotifyConfig

LEARNED_TEXT = ("tokenizer", "prompt", "prompt_with_input", "response", "rejected", "system", "own_template")
"""Settings that become tokens. They stay as they are, whatever they look like."""
NEEDS_NO_SECRET = ("data.", "tokenizer.", "slurm.", "kubernetes.")


def without_secrets(config: Config) -> Config:
    notify = NotifyConfig(to=list(map(concealed_whole, config.notify.to)))
    return replace(_with_texts(config, concealed), notify=notify)


def with_secrets(config: Config) -> Config:
    """Puts back those that the environment still holds."""
    config = _with_texts(config, revealed)
    for url in config.notify.to:
        remember_secret(url)
    return config


def comparable(config: Config) -> Config:
    return _with_texts(config, anonymous)


def lost_secrets(config: Config) -> list[str]:
    """The keys that a launch uses, and whose secrets could not be put back."""
    used = {key: value for key, value in flatten(asdict(config)).items() if not key.startswith(NEEDS_NO_SECRET)}
    return [key for key, value in used.items() if lacks_a_secret(str(value))]


def _with_texts(config: Config, change: Callable[[str], str]) -> Config:
    def visit(value: Any, name: str) -> Any:
        if name in LEARNED_TEXT:
            return value
        if is_dataclass(value) and not isinstance(value, type):
            return replace(value, **{each.name: visit(getattr(value, each.name), each.name) for each in fields(value)})
        if isinstance(value, dict):
            return {key: visit(each, key) for key, each in value.items()}
        if isinstance(value, list):
            return [visit(each, name) for each in value]
        if not isinstance(value, str):
            return value
        # A weak password may be a folder's name too, and the run must find its files without that variable.
        return value if (changed := change(value)) == value or _is_path(value) else changed

    changed: Config = visit(config, "")
    return changed


def _is_path(text: str) -> bool:
    try:
        return Path(text.partition(".py:")[0] + ".py" if ".py:" in text else text).exists()
    except OSError:
        return False
