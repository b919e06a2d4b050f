"""How long a call of users' code that keeps failing is tried again."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ftlaunch.common.terminal import duration
from ftlaunch.failures.causes import CAUSES
from ftlaunch.findings import Refusal, refuse
from ftlaunch.processes.hosts import CallFailed, Waiting

FIRST_PAUSE_SECONDS = 0.25
LONGEST_PAUSE_SECONDS = 15
LEAST_TRIES = 3
TRIES_OF_A_BUG = 4


@dataclass(frozen=True)
class Onlooker:
    """Hears what a roll-out is waiting for."""

    on_wait: Callable[[], object] = lambda: None
    """Is called many times a second, while calls are within their time limits."""
    on_pause: Callable[[], object] = lambda: None
    """Is called between tries. It may raise, to give up."""
    on_trouble: Callable[[str], object] = lambda _message: None


class Patience:
    """Counts the failures of one call."""

    def __init__(self, outage_seconds: float, onlooker: Onlooker) -> None:
        self.failures = 0
        self._signs_of_a_bug = 0
        self._outage_seconds = outage_seconds
        self._onlooker = onlooker
        self._began = 0.0

    def is_spent(self, failure: CallFailed, is_no_outage: bool) -> bool:
        """Counts a failure, and says whether it is for good. `is_no_outage` says that other calls do work."""
        self._began = self._began or time.monotonic()
        self.failures += 1
        self._signs_of_a_bug += failure.failed.may_be_bug and is_no_outage
        has_lasted = self.failures >= LEAST_TRIES and time.monotonic() - self._began > self._outage_seconds
        return has_lasted or self._signs_of_a_bug >= TRIES_OF_A_BUG

    def pause(self, failure: CallFailed) -> Waiting[None]:
        """Waits before the next try, twice as long each time."""
        if self.failures == 1:
            self._onlooker.on_trouble(f"{failure}; it is tried again, for up to {duration(self._outage_seconds)}")
        end = time.monotonic() + min(LONGEST_PAUSE_SECONDS, FIRST_PAUSE_SECONDS * 2 ** min(10, self.failures - 1))
        while time.monotonic() < end:
            self._onlooker.on_pause()
            yield

    def refusal(self, failure: CallFailed, origins: list[str]) -> Refusal:
        """Returns the end of the run, with the rows and the user's own traceback."""
        rows = ", ".join(origins[:3]) + (", ..." if origins[3:] else "")
        tries = f"{self.failures} tries in {duration(time.monotonic() - self._began)}"
        message = "\n".join(filter(None, [f"{failure} (on {rows}; {tries})", failure.failed.frames]))
        return refuse("reward", message, CAUSES["reward"].fix)
