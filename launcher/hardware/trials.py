"""Runs probes in throw-away children. Whatever happens to one, a hang or a segfault too, is only its verdict."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ftlaunch.failures.diagnosis import Diagnosis
from ftlaunch.failures.signatures import Weight
from ftlaunch.processes.child import POLL_SECONDS, Child
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import Call

WRONG_RESULT = "WrongResultError: "
GRACE_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Probe:
    doing: str
    """For messages: `a kernel on cuda:0`."""
    calls: Sequence[Call[Any]]
    """One child is started for each."""
    environment: dict[str, str] = field(default_factory=dict)
    if_wrong: str = "cuda_fault"
    """The cause that wrong numbers stand for."""


@dataclass(frozen=True)
class Verdict:
    result: Any = None
    failure: Diagnosis | None = None


def run_probes(children: Children, probes: Sequence[Probe], one_by_one: bool = False) -> list[Verdict]:
    if one_by_one:
        return [run_probes(children, [probe])[0] for probe in probes]
    started = [[children.start(call, environment=probe.environment) for call in probe.calls] for probe in probes]
    began = time.monotonic()  # `start` may have waited long for the standby's imports.
    return [_verdict(probe, ranks, began) for probe, ranks in zip(probes, started, strict=True)]


def _verdict(probe: Probe, ranks: list[Child[Any]], began: float) -> Verdict:
    seconds = probe.calls[0].task.seconds
    deadline = began + seconds
    while (is_running := any(child.poll() is None for child in ranks)) and time.monotonic() < deadline:
        if any(child.has_failed() for child in ranks):  # The others would wait for ever, or name the real cause.
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        time.sleep(POLL_SECONDS)
    found = max((child.diagnose() for child in ranks if child.has_failed()), key=lambda each: each.weight, default=None)
    for child in ranks:
        child.kill()
    if found:
        wrong = found.evidence.partition(WRONG_RESULT)[2]
        return Verdict(failure=Diagnosis(probe.if_wrong, wrong) if wrong else found)
    if is_running:
        return Verdict(failure=Diagnosis("hang", f"no answer in {seconds:g} s", Weight.VAGUE))
    return Verdict(ranks[0].result())
