"""Upgrades the JSON of `run.json`, one format at a time. The run's next launch writes it back in the newest."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from ftlaunch.common.serialization import read_json

Json = dict[str, Any]
OTHER_MASKS = "this run was begun by ftlaunch 0.1.0, and goes on with other dropout masks than it would have had"


def upgrade_record(record: Json, run: Path) -> Json:
    """Returns the record of the run in this folder as the newest format has it."""
    while record["format"] in UPGRADES:
        UPGRADES[record["format"]](record, run)
        record["format"] += 1
    return record


def _from_format_1(record: Json, run: Path) -> None:
    """0.1.0 recorded neither its settings nor more of the model than samples."""
    settings = _settings(run)
    record["model_identity"] = {"sampled": record["model_fingerprint"]}
    model = record["model"]
    if not model.get("revision") and not Path(model["folder"]).exists():
        # Nothing but an edit of config.yaml could follow a model that had moved.
        moved = settings.get("model", {}).get("name", model["name"])
        if moved != model["name"] and not model.get("adapter"):
            model |= {"name": moved, "folder": moved}
    record["seeded_dropout"] = False


def _from_format_2(record: Json, run: Path) -> None:
    """0.2.0 named columns only in its description of the data, and held rows out by their position."""
    data = record["data"]
    data["columns"] = re.findall(r'"([^"]+)"', data["description"])
    data["has_tools"] = ', tools "' in data["description"]
    data["split"] = "split_by_position"
    data["template_steps"] = _template_steps(run / "data")
    record["identity"] = record.pop("model_identity", None) or {"sampled": record["model_fingerprint"]}
    del record["model_fingerprint"]
    if not record.pop("seeded_dropout", False):
        lora = _settings(run).get("lora", {})
        if lora.get("dropout") or record["shape"].get("dropout"):
            record["upgrade_notes"] = [OTHER_MASKS]


def _settings(run: Path) -> Json:
    """Reads `config.yaml` as it is. What is wrong with it is said when it is loaded as a config."""
    try:
        settings = yaml.safe_load((run / "config.yaml").read_bytes())
    except (OSError, yaml.YAMLError):
        return {}
    return settings if isinstance(settings, dict) else {}


def _template_steps(data: Path) -> list[str]:
    """Finds what training added to the chat template. 0.2.0 listed that in a file, and 0.1.0 only in a note."""
    try:
        if (data / "template_rows.json").exists():
            return list(read_json(data / "template_rows.json")["steps"])
        findings = read_json(data / "manifest.json")["findings"]
    except (OSError, ValueError, KeyError):
        return []  # The data is damaged, and will be prepared again.
    notes = "".join(each["message"] for each in findings if each["code"] == "chat_template")
    return [step for step in STEPS_OF_FORMAT_1 if step in notes]


STEPS_OF_FORMAT_1 = ("tool calls", "tools", "later system messages", "system messages")
UPGRADES: dict[int, Callable[[Json, Path], None]] = {1: _from_format_1, 2: _from_format_2}
