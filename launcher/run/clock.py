"""When a checkpoint is due."""

FIRST_SECONDS = 30.0
USUAL_SECONDS = 300.0
LONGEST_SECONDS = 1800.0
COST_SHARE = 0.01


class Clock:
    """The interval doubles from 30 s to 5 min. It stretches, up to 30 min, until saving holds training up for 1%."""

    def __init__(self, now: float) -> None:
        self._started = self._saved = now
        self._cost = 0.0

    def is_due(self, now: float) -> bool:
        interval = min(USUAL_SECONDS, max(FIRST_SECONDS, self._saved - self._started))
        return now - self._saved >= min(LONGEST_SECONDS, max(interval, self._cost / COST_SHARE))

    def note_save(self, began: float, now: float) -> None:
        self._saved = now
        self._cost = now - began
