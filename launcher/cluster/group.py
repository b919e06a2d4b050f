"""The supervisors of one run. Alone, which is the usual case, all of this is trivial."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from ftlaunch.cluster.placement import Placement
from ftlaunch.common.serialization import from_json, to_json
from ftlaunch.failures.diagnosis import refusal_from
from ftlaunch.findings import Finding, Refusal

T = TypeVar("T")


class NodeLost(Exception):
    fix = "check that node and its log, then run the same command again: it continues from the last checkpoint"


class Group:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.size = placement.size
        self.is_leader = placement.index == 0

    def all_gather(self, kind: type[T], value: T) -> list[T]:
        """Waits for every supervisor, and returns the value of each."""
        return [from_json(kind, json.loads(text)) for text in self._exchange(to_json(value))]

    def finish_together(self) -> None:
        """A Job does not replace a pod that has succeeded, so none may succeed while another can still be evicted."""
        if self.placement.is_in_job:
            self.all_gather(bool, True)

    def run_collectively(self, kind: type[T], work: Callable[[], T], *, here: bool) -> list[T]:
        """Does `work` on the supervisors where `here` holds, and returns their results. When one refuses, all do.

        The results travel as JSON, and are rebuilt as `kind`.
        """
        results = []
        findings = []
        try:
            results = [work()] if here else []
        except (Refusal, OSError) as problem:
            findings = refusal_from(problem).findings
        if findings := [each for theirs in self.all_gather(list[Finding], findings) for each in theirs]:
            raise Refusal(*dict.fromkeys(findings))
        return [from_json(kind, each) for theirs in self.all_gather(list[Any], results) for each in theirs]

    def run_on_leader(self, kind: type[T], work: Callable[[], T]) -> T:
        """Does `work` on the first supervisor, and gives all of them its result, which is a `kind`."""
        return self.run_collectively(kind, work, here=self.is_leader)[0]

    def _exchange(self, text: str) -> list[str]:
        return [text]

    def begin_round(self, number: int) -> None:
        """Clears the alarm for a new attempt."""

    def raise_alarm(self) -> None:
        """Tells the others that this attempt is over."""

    def is_alarmed(self) -> bool:
        return False

    def others_progressed(self, progressed_here: bool) -> bool:
        return False

    def shorten_timeout(self) -> None:
        """Stops waiting long for a silent supervisor, because the run is ending."""

    def close(self) -> None:
        pass
