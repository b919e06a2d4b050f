"""The figures of every step, as arrays: a history may have millions of steps."""

import numpy as np
from numpy.typing import NDArray

from ftlaunch.run.events import EventReader, first_voided_step, is_number, objects_in
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History

Points = NDArray[np.float64]
"""Rows of a step and a value."""
NAMES = ("step", "seconds", "loss", "reward", "tokens", "memory_gib", "lr", "grad_norm")


class Curves:
    def __init__(self, run: RunFolder) -> None:
        blocks = [np.empty((0, len(NAMES))), *map(_rows, EventReader(run.events_file).blocks())]
        table = np.concatenate(blocks)
        table = table[np.isfinite(table[:, 0])]
        # A step counts unless the run later went back to before it.
        lowest_later = np.append(np.minimum.accumulate(table[::-1, 0])[::-1], np.inf)[1:]
        table = table[(table[:, 0] < lowest_later) & np.isfinite(table[:, 1])]
        self._columns = dict(zip(NAMES, table.T, strict=True))
        with np.errstate(all="ignore"):
            self._columns["speed"] = self._columns["tokens"] / self._columns["seconds"]

    def __getitem__(self, name: str) -> Points:
        known = np.isfinite(self._columns[name])
        return np.column_stack([self._columns["step"][known], self._columns[name][known]])


def held_out(history: History, name: str) -> list[tuple[int, float]]:
    return [(step, event[name]) for step, event in sorted(history.evaluations.items()) if is_number(event.get(name))]


def _rows(block: bytes) -> NDArray[np.float64]:
    """A row for each step, with NaN for what it lacks. An attempt is a row with only the first step that it voids."""
    rows = []
    for event in objects_in(block):
        first_voided = first_voided_step(event)
        if first_voided is not None:
            figures = event if event["event"] == "step" else {}
            rows.append([first_voided, *map(figures.get, NAMES[1:])])
    try:
        return np.array(rows, np.float64).reshape(-1, len(NAMES))
    except (TypeError, ValueError):
        return np.array([[each if type(each) in (int, float) else None for each in row] for row in rows], np.float64)
