"""Upgrades the JSON of `command.json`."""

from typing import Any


def upgrade_command(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the record as the newest format has it. Format 1 knew one training, whose fields lay at the top."""
    if stored["format"] > 1 or not stored.get("can_resume"):
        return stored
    training = {name: stored[name] for name in ("identity", "total_steps", "micro_batch_size")}
    return stored | {"trainings": [training]}
