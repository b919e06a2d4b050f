"""The supervisors of one run. Alone, which is the usual case, all of this is trivial."""

import json
from collections.abc import Callable
from typing import Any

from ftlaunch.cluster.placement import Placement
from ftlaunch.common.serialization import from_json, to_json
from ftlaunch.failures.diagnosis import refusal_from
from ftlaunch.findings import Finding, Refusal


class NodeLost(Exception):
    fix = "check that node and its log, then run the same command again: it continues from the last checkpoint"


class Group:
    def __init__(self, placement: Placement) -> None:
        self.placement = placement
        self.size = placement.size
        self.is_leader = placement.index == 0

    def all_gather(self, value: Any) -> list[Any]:
        """Waits for every supervisor, and returns the value of each, as plain JSON."""
        return [json.loads(to_json(value))]

    def broadcast(self, value: Any) -> Any:
        """The leader's value."""
        return self.all_gather(value)[0]

    def run_collectively(self, work: Callable[[], Any], *, here: bool) -> list[Any]:
        """Does `work` on the supervisors where `here` holds. When one of them refuses, all do."""
        try:
            mine = {"result": work() if here else None}
        except (Refusal, OSError) as problem:
            mine = {"findings": refusal_from(problem).findings}
        outcomes = self.all_gather(mine)
        findings = [from_json(Finding, each) for outcome in outcomes for each in outcome.get("findings", [])]
        if findings:
            raise Refusal(*dict.fromkeys(findings))
        return [outcome["result"] for outcome in outcomes]

    def begin_round(self, number: int) -> None:
        """Clears the alarm for a new attempt."""

    def raise_alarm(self) -> None:
        """Tells the others that this attempt is over."""

    def is_alarmed(self) -> bool:
        return False

    def others_progressed(self, progressed_here: bool) -> bool:
        return False

    def shorten_timeout(self) -> None:
        """The run is ending, so a silent supervisor is not waited for long."""

    def close(self) -> None:
        pass
