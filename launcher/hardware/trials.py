"""Runs probes in throw-away children. Whatever happens to one, a hang or a segfault too, is only its verdict."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ftlaunch.failures.diagnosis import Diagnosis, diagnose_exit, diagnose_lines
from ftlaunch.failures.signatures import Weight
from ftlaunch.processes.children import POLL_SECONDS, Child, Children

WRONG_RESULT = "WrongResultError: "
GRACE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Probe:
    doing: str
    """For messages: `a kernel on cuda:0`."""
    function: str
    arguments: Sequence[Any]
    """One child is started for each."""
    seconds: float = 90
    """Generous: where children cannot be forked, it includes importing torch from a cold disk."""
    environment: dict[str, str] = field(default_factory=dict)
    if_wrong: str = "cuda_fault"
    """The cause that wrong numbers stand for."""


@dataclass(frozen=True)
class Verdict:
    result: Any = None
    failure: Diagnosis | None = None


class _Trial:
    def __init__(self, children: Children, probe: Probe) -> None:
        self._probe = probe
        self._ranks = [children.start(probe.function, each, environment=probe.environment) for each in probe.arguments]
        self._deadline = time.monotonic() + probe.seconds  # `start` may have waited long for the standby's imports.
        self.verdict: Verdict | None = None

    def look(self) -> None:
        ended = [(child, status) for child in self._ranks if (status := child.poll()) is not None]
        failed = [(child, status) for child, status in ended if "result" not in child.outcome()]
        if failed:  # The others would wait for it for ever, but one of them may be about to give the real cause.
            self._deadline = min(self._deadline, time.monotonic() + GRACE_SECONDS)
        if len(ended) < len(self._ranks) and time.monotonic() < self._deadline:
            return
        if failed:
            self.verdict = Verdict(failure=max((self._name(*each) for each in failed), key=lambda each: each.weight))
        elif len(ended) < len(self._ranks):
            self.verdict = Verdict(failure=Diagnosis("hang", f"no answer in {self._probe.seconds:g} s", Weight.VAGUE))
        else:
            self.verdict = Verdict(self._ranks[0].outcome()["result"])
        for child in self._ranks:
            child.kill()

    def _name(self, child: Child, status: int) -> Diagnosis:
        raised = child.outcome().get("error", "").splitlines()
        if raised and WRONG_RESULT in raised[-1]:
            return Diagnosis(self._probe.if_wrong, raised[-1].partition(WRONG_RESULT)[2])
        found = diagnose_lines(child.log_tail())
        if raised:
            return found or Diagnosis("unknown", raised[-1], Weight.VAGUE)
        return found if found and found.cause not in ("unknown", "crash") else diagnose_exit(status)


def run_probes(children: Children, probes: Sequence[Probe], one_by_one: bool = False) -> list[Verdict]:
    if one_by_one:
        return [run_probes(children, [probe])[0] for probe in probes]
    trials = [_Trial(children, probe) for probe in probes]
    while running := [trial for trial in trials if not trial.verdict]:
        time.sleep(POLL_SECONDS)
        for trial in running:
            trial.look()
    return [trial.verdict for trial in trials if trial.verdict]
