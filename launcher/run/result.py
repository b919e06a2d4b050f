"""`ftlaunch.json`, a result's own record. It lies with the weights, and all that is said of them comes from it.

It is shared with them, so it names files but never the folders that they are in.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from ftlaunch.common.files import digest_of, first_difference
from ftlaunch.common.serialization import from_json, read_json
from ftlaunch.model.identity import Identity

FORMAT = 1
RESULT_FILE = "ftlaunch.json"
PROMPT_KEYS = (
    *("prompt", "response", "rejected", "system", "images", "columns", "prompt_with_input", "message_keys", "roles"),
    "tokenize",
)
"""The keys under `data` that say how a row becomes a prompt. None of them names a file or code."""
Figures = dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Stage:
    """One run in the making of a model."""

    recipe: str
    data: str = ""
    steps: int | None = None
    rewards: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Lineage:
    base: str
    """The model that the first stage began with."""
    revision: str | None = None
    stages: list[Stage] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Remark:
    code: str
    message: str


@dataclass(frozen=True, kw_only=True)
class Prompting:
    """How a model was asked in training, so that it is asked the same way without its run."""

    settings: dict[str, Any] = field(default_factory=dict)
    """Those of `PROMPT_KEYS` that were set."""
    columns: list[str] = field(default_factory=list)
    format: dict[str, Any] = field(default_factory=dict)
    """The `prompts` of the tokens' manifest."""
    longest_answer: int = 0
    labels: list[list[int]] = field(default_factory=list)
    """In an export: the tokens of each label, if the answers are a closed set."""
    schema: dict[str, Any] | None = None
    """In an export: what the answers fit, if they are JSON."""


@dataclass(frozen=True, kw_only=True)
class Result:
    format: int = FORMAT
    step: int
    """The step whose weights these are."""
    last_step: int
    """The step at which training ended; a later one under `train.keep_best`."""
    total_steps: int
    is_checkpoint: bool = False
    original: Figures = field(default_factory=dict)
    tuned: Figures = field(default_factory=dict)
    """The held-out figures of these weights."""
    warnings: list[Remark] = field(default_factory=list)
    lineage: Lineage
    code: dict[str, str] = field(default_factory=dict)
    """Checksums of the user's own rewards and recipe."""
    checksums: dict[str, str] = field(default_factory=dict)
    """Of the weights' files. Users may edit the others."""
    files: dict[str, str] = field(default_factory=dict)
    """Checksums of the other files as they were written, which tell them from what users add or edit."""
    base: Identity | None = None
    """Of the model that `adapter_config.json` names, unless a commit on the hub says which it is."""
    prompting: Prompting | None = None

    @property
    def weights(self) -> str:
        """Stands for these weights; empty if they have no checksums."""
        return digest_of(self.checksums) if self.checksums else ""


def read_result(folder: Path) -> Result | None:
    """None where there is no record, or none that this version can read."""
    try:
        result = from_json(Result, read_json(folder / RESULT_FILE))
    except (OSError, ValueError):
        return None
    return result if result.format <= FORMAT else None


def visible_damage(folder: Path) -> str | None:
    """What is wrong with a result, as far as that shows without reading its weights."""
    configs = sorted(folder.glob("*config.json"))
    weights = sorted(folder.glob("*.safetensors"))
    if not weights or not {"config.json", "adapter_config.json"} & {file.name for file in configs}:
        return "its weights or its config are missing"
    for file in (*configs, *weights):
        try:
            if file in configs:
                read_json(file)
            else:
                safe_open(file, "numpy")
        except (OSError, ValueError, SafetensorError):
            return f"{file.name} cannot be read"
    return None


def damage_of(folder: Path) -> str | None:
    """What is wrong with a result; None if it is whole."""
    result = read_result(folder)
    return (result and first_difference(folder, result.checksums)) or visible_damage(folder)
