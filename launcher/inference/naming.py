"""Tells what a command's word names: a run, or a model's folder or hub id."""

import re
from dataclasses import replace
from pathlib import Path

from ftlaunch.config.schema import ModelConfig
from ftlaunch.findings import Refusal
from ftlaunch.model.source import ADAPTER_CONFIG
from ftlaunch.run.folder import RUNS, RunFolder

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def holds_model(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("config.json", ADAPTER_CONFIG))


def named_run(word: str) -> RunFolder | None:
    """Returns the run that `word` names, or None if it names a model. Refuses what is neither."""
    try:
        return RunFolder.open(word)
    except Refusal as refusal:
        path = Path(word).expanduser()
        if holds_model(path):
            return None
        if not HUB_ID.fullmatch(word) or Path(path.parts[0]).exists() or path.parts[0] == RUNS.name:
            raise
        if (RUNS / word).exists():
            raise
        _require_on_hub(word, refusal)
        return None


def _require_on_hub(name: str, not_a_run: Refusal) -> None:
    from ftlaunch.model.files import locate_model  # The hub's client is slow to import.

    try:
        locate_model(ModelConfig(name=name))
    except Refusal as not_a_model:
        (finding,) = not_a_run.findings
        message = f"{finding.message}, nor a model: {not_a_model.findings[0].message}"
        raise Refusal(
            replace(finding, message=message, fix=f"{finding.fix}; or {not_a_model.findings[0].fix}")
        ) from None
