"""The figures of every step, as arrays: a history may have millions of steps."""

from itertools import islice

import numpy as np
from numpy.typing import NDArray

from ftlaunch.run.events import EventReader, first_voided_step, is_number, objects_in
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History

Points = NDArray[np.float64]
"""Rows of a step and a value."""
NAMES = ("step", "seconds", "loss", "reward", "tokens", "memory_gib", "lr", "grad_norm")
UNCHARTED = ("event", "time")


class Curves:
    def __init__(self, run: RunFolder) -> None:
        names = NAMES + _reward_figures(run)
        blocks = [np.empty((0, len(names))), *(_rows(block, names) for block in EventReader(run.events_file).blocks())]
        table = np.concatenate(blocks)
        table = table[np.isfinite(table[:, 0])]
        # A step counts unless the run later went back to before it.
        lowest_later = np.append(np.minimum.accumulate(table[::-1, 0])[::-1], np.inf)[1:]
        table = table[(table[:, 0] < lowest_later) & np.isfinite(table[:, 1])]
        self._columns = dict(zip(names, table.T, strict=True))
        with np.errstate(all="ignore"):
            self._columns["speed"] = self._columns["tokens"] / self._columns["seconds"]

    @property
    def of_rewards(self) -> list[str]:
        """The names of the figures that only a run with rewards has."""
        return [name for name in self._columns if name not in (*NAMES, "speed")]

    def __getitem__(self, name: str) -> Points:
        known = np.isfinite(self._columns[name])
        return np.column_stack([self._columns["step"][known], self._columns[name][known]])


def _reward_figures(run: RunFolder) -> tuple[str, ...]:
    """Returns what the first steps of a run with rewards have besides `NAMES`."""
    first = next(iter(EventReader(run.events_file).blocks()), b"")
    steps = (event for event in objects_in(first) if event.get("event") == "step" and "reward" in event)
    names = dict.fromkeys(name for event in islice(steps, 100) for name in event)
    return tuple(name for name in names if name not in (*NAMES, *UNCHARTED) and not name.startswith("reward_std"))


def held_out(history: History, name: str) -> list[tuple[int, float]]:
    return [(step, event[name]) for step, event in sorted(history.evaluations.items()) if is_number(event.get(name))]


def _rows(block: bytes, names: tuple[str, ...]) -> NDArray[np.float64]:
    """A row for each step, with NaN for what it lacks. An attempt is a row with only the first step that it voids."""
    rows = []
    for event in objects_in(block):
        first_voided = first_voided_step(event)
        if first_voided is not None:
            figures = event if event["event"] == "step" else {}
            rows.append([first_voided, *map(figures.get, names[1:])])
    try:
        return np.array(rows, np.float64).reshape(-1, len(names))
    except (TypeError, ValueError):
        return np.array([[each if type(each) in (int, float) else None for each in row] for row in rows], np.float64)
