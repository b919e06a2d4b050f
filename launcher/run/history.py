"""What a run's events add up to. It reads whatever is there: a damaged run is the one most in need of a look."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ftlaunch.common.serialization import read_json
from ftlaunch.config.keys import flatten
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder

INTERRUPTED = "interrupted"
"""The cause of a restart that follows no recorded failure: the supervisor itself died."""
NEEDED_NUMBERS = {
    "attempt": ("from_step",),
    "step": ("step", "seconds"),
    "eval": ("step",),
    "checkpoint": ("step",),
    "end": ("step",),
}


def is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def stored(file: Path, kind: type[Any] = dict) -> Any:
    """A JSON or YAML file's content, or an empty `kind` where it is missing or damaged."""
    try:
        value = yaml.safe_load(file.read_bytes()) if file.suffix == ".yaml" else read_json(file)
    except (OSError, ValueError, yaml.YAMLError):
        return kind()
    return value if isinstance(value, kind) else kind()


def settings_of(run: RunFolder) -> dict[str, Any]:
    """By dotted key. `RunFolder.config` would import Hydra, and refuse a damaged file."""
    return flatten(stored(run.config_file))


@dataclass
class History:
    steps: dict[int, Event] = field(default_factory=dict)
    """Steps repeat after a rollback, and the last one counts."""
    evaluations: dict[int, Event] = field(default_factory=dict)
    checkpoints: set[int] = field(default_factory=set)
    failures: list[Event] = field(default_factory=list)
    """Each with `lost_seconds` added: from its last progress until the run got further than it had been."""
    remarks: list[Event] = field(default_factory=list)
    restarts: list[str] = field(default_factory=list)
    """The cause of each. Continuing a run that was stopped on request, or had finished, is no restart."""
    ending: str | None = None
    """None while the last attempt has not ended in order."""
    step: int = 0
    highest_step: int = 0
    started: float | None = None
    updated: float | None = None
    seconds: float = 0.0
    """Without the time in which nothing ran."""
    lost_seconds: float = 0.0

    def __post_init__(self) -> None:
        self._has_begun = self._is_behind = False
        self._cause: str | None = None

    def add(self, event: Event) -> None:
        kind = str(event["event"])
        if not all(is_number(event.get(name)) for name in ("time", *NEEDED_NUMBERS.get(kind, ()))):
            return
        if kind == "failure":
            self._add_failure(event)
        self._count_time(event)
        if kind == "attempt":
            self._add_attempt(event)
        elif kind == "step":
            self.step = event["step"]
            self.steps[self.step] = event
            if self.step > self.highest_step:
                self.highest_step, self._is_behind = self.step, False
            self._cause = None  # A failure that was handled in place restarts nothing.
        elif kind == "eval":
            self.evaluations[event["step"]] = event
        elif kind == "checkpoint":
            self.checkpoints.add(event["step"])
        elif kind == "end":
            self.ending, self.step = str(event.get("status")), event["step"]
        elif kind in ("warning", "note", "refresh"):
            self.remarks.append(event)
            self._cause = "refresh" if kind == "refresh" else self._cause

    def _add_failure(self, event: Event) -> None:
        self._cause, self._is_behind = str(event.get("cause")), True
        step = event["step"] if is_number(event.get("step")) else self.step
        self.failures.append(event | {"cause": self._cause, "step": step, "lost_seconds": 0.0})

    def _add_attempt(self, event: Event) -> None:
        if self._has_begun and self.ending in (None, "failed"):
            self.restarts.append(self._cause or INTERRUPTED)
            if not self._cause:
                message = "the run was ended from outside, with no chance to say so or to save"
                self._add_failure({"time": event["time"], "cause": INTERRUPTED, "action": "retry", "message": message})
        self._has_begun, self._cause, self.ending, self.step = True, None, None, event["from_step"]

    def _count_time(self, event: Event) -> None:
        was_down = self.ending or (event["event"] == "attempt" and not self._cause)
        gap = 0.0 if was_down or self.updated is None else max(0.0, event["time"] - self.updated)
        self.seconds += gap
        if self._is_behind:
            is_new = event["event"] == "step" and event["step"] > self.highest_step
            lost = max(0.0, gap - event["seconds"]) if is_new else gap
            self.lost_seconds += lost
            self.failures[-1]["lost_seconds"] += lost
        self.started = event["time"] if self.started is None else self.started
        self.updated = event["time"]


def history_of(run: RunFolder) -> History:
    history = History()
    for event in run.events():
        history.add(event)
    return history
