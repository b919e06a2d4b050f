"""What a run's events add up to. It reads whatever is there: a damaged run is the one most in need of a look."""

import math
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from ftlaunch.common.serialization import read_json
from ftlaunch.common.terminal import command_line
from ftlaunch.config.keys import flatten
from ftlaunch.run.events import Event, EventReader, events_in, first_voided_step, is_number, lines_of_kind
from ftlaunch.run.folder import RunFolder

INTERRUPTED = "interrupted"
"""The cause of a restart that follows no recorded failure: the supervisor itself died."""


def stored(file: Path, kind: type[Any] = dict) -> Any:
    """A JSON or YAML file's content, or an empty `kind` where it is missing or damaged."""
    try:
        value = yaml.safe_load(file.read_bytes()) if file.suffix == ".yaml" else read_json(file)
    except (OSError, ValueError, yaml.YAMLError):
        return kind()
    return value if isinstance(value, kind) else kind()


def settings_of(run: RunFolder) -> dict[str, Any]:
    """By dotted key. `RunFolder.config` would import Hydra, and refuse a damaged file."""
    if run.is_command():
        settings = {"recipe": "run", "command": command_line(*stored(run.path / "command.json").get("command", []))}
        mirror = flatten(stored(run.config_file)).get("checkpoint.mirror")
        return settings | ({"checkpoint.mirror": mirror} if mirror else {})
    recorded = stored(run.path / "run.json").get("settings")
    return flatten(recorded if isinstance(recorded, dict) else stored(run.config_file))


@dataclass
class History:
    steps: dict[int, Event] = field(default_factory=dict)
    """Those that no later attempt has gone back on. Of a long history, `catch_up` reads only some and the last."""
    evaluations: dict[int, Event] = field(default_factory=dict)
    checkpoints: set[int] = field(default_factory=set)
    failures: list[Event] = field(default_factory=list)
    """Each with `lost_seconds` added: from its last progress until the run got further than it had been."""
    remarks: list[Event] = field(default_factory=list)
    earlier_remarks: int = 0
    """How many of them came before the last attempt."""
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
    attempts: int = 0
    has_ended_trial: bool = False
    """Whether the last attempt was a whole trial of `train.lr=auto`, so that the next one is no restart."""

    def __post_init__(self) -> None:
        self._is_behind = False
        self._cause: str | None = None

    def catch_up(self, reader: EventReader, until: float = math.inf) -> None:
        """Adds the stored events up to a time. Where steps only follow each other, the last stands for them all."""
        waiting: deque[bytes] = deque()
        for block in reader.blocks():
            waiting.append(block)
            if len(waiting) > 2:
                self._add_block(self._abridged(waiting.popleft()), until)
        self._add_block(b"".join(waiting), until)

    def _abridged(self, block: bytes) -> bytes:
        others = lines_of_kind(block, '(?!step")')
        last = block[block.rfind(b"\n", 0, -1) + 1 :]
        if self._is_behind or lines_of_kind(others, "attempt|failure|end"):
            return block
        return others if others.endswith(last) else others + last

    def _add_block(self, block: bytes, until: float) -> None:
        for event in events_in(block):
            if event["time"] <= until:
                self.add(event)

    def add(self, event: Event) -> None:
        kind = event["event"]
        if kind == "failure":
            self._add_failure(event)
        self._count_time(event)
        self._void_from(first_voided_step(event))
        if kind == "attempt":
            self._add_attempt(event)
        elif kind == "step":
            self.step = event["step"]
            self.steps[self.step] = event
            if self.step > self.highest_step:
                self.highest_step = self.step
                self._is_behind = False
            self._cause = None  # A failure that was handled in place restarts nothing.
        elif kind == "eval":
            self.evaluations[event["step"]] = event
        elif kind == "checkpoint":
            self.checkpoints.add(event["step"])
        elif kind == "end":
            self.ending = str(event.get("status"))
            self.step = event["step"]
        elif kind in ("warning", "note", "refresh"):
            self.remarks.append(event)
            self._cause = "refresh" if kind == "refresh" else self._cause
            self.has_ended_trial |= "trial_lr" in event

    def _add_failure(self, event: Event) -> None:
        self._cause = str(event.get("cause"))
        self._is_behind = True
        step = event["step"] if is_number(event.get("step")) else self.step
        self.failures.append(event | {"cause": self._cause, "step": step, "lost_seconds": 0.0})

    def _add_attempt(self, event: Event) -> None:
        if self.attempts and self.ending in (None, "failed") and not self.has_ended_trial:
            self.restarts.append(self._cause or INTERRUPTED)
            if not self._cause:
                message = "the run was ended from outside, with no chance to say so or to save"
                self._add_failure({"time": event["time"], "cause": INTERRUPTED, "action": "retry", "message": message})
        self._cause = None
        self.ending = None
        self.has_ended_trial = False
        self.step = event["from_step"]
        self.attempts = self.attempts + 1
        self.earlier_remarks = len(self.remarks)

    def _void_from(self, first: int | None) -> None:
        """Forgets the steps, evaluations and checkpoints that the run has gone back on."""
        if first is None:
            return
        self.checkpoints = {step for step in self.checkpoints if step < first}
        for events in (self.steps, self.evaluations):
            while events and next(reversed(events)) >= first:
                events.popitem()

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


def history_of(run: RunFolder, until: float = math.inf) -> History:
    history = History()
    history.catch_up(EventReader(run.events_file), until)
    return history
