"""Upgrades the JSON of a run that supervises a command."""

from typing import Any


def upgrade_command(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns the record as the newest format has it. Format 1 knew one training, whose fields lay at the top."""
    if stored["format"] > 1 or not stored.get("can_resume"):
        return stored
    training = {name: stored[name] for name in ("identity", "total_steps", "micro_batch_size")}
    return stored | {"trainings": [training]}


def upgrade_saved(state: dict[str, Any], step: int) -> dict[str, Any]:
    """Completes the `state.json` of a command's checkpoint. In format 1, each was one of the first training."""
    return {"training": 1, "own_step": step, "is_finished": False} | state
