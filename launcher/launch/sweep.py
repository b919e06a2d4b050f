"""`--multirun`: one run, in a folder of its own, for each combination of overrides."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ftlaunch.cluster.placement import detect_placement
from ftlaunch.common.terminal import print_findings, print_table, say
from ftlaunch.config.overrides import expand_sweeps, split_override
from ftlaunch.config.schema import Config
from ftlaunch.findings import Exit, Refusal
from ftlaunch.launch.main import launch
from ftlaunch.report.progress import describe_evaluation
from ftlaunch.run.events import by_step
from ftlaunch.run.folder import RUNS, RunFolder

OUTCOMES = {Exit.DONE: "finished", Exit.FAILED: "failed", Exit.REFUSED: "refused", Exit.STOPPED: "stopped"}


@dataclass(frozen=True)
class Member:
    overrides: list[str]
    varied: str
    folder: Path


def members_of(words: Sequence[str], compose: Callable[[Sequence[str]], Config]) -> list[Member]:
    """Lists a sweep's runs. Their folders are numbered, so the same command with a `run.dir` continues it."""
    combinations = expand_sweeps(list(words))
    shared = [word for word in combinations[0] if all(word in each for each in combinations)]
    try:
        parent = compose(shared).run.dir
    except Refusal as refusal:
        # A key that only a swept one makes valid is no mistake; an unknown one is a mistake in every run.
        if any("there is no" in finding.message for finding in refusal.findings):
            raise
        parent = next((text for key, text in map(split_override, shared) if key == "run.dir"), None)
    stem = f"sweep-{detect_placement().job or time.strftime('%Y%m%d-%H%M%S')}"
    members = []
    for number, overrides in enumerate(combinations):
        folder = Path(parent) / str(number) if parent else RUNS / f"{stem}-{number}"
        varied = " ".join(word for word in overrides if word not in shared)
        members.append(Member([*overrides, f"run.dir={folder}"], varied, folder))
    return members


def run_sweep(words: Sequence[str], compose: Callable[[Sequence[str]], Config]) -> Exit:
    members, statuses = members_of(words, compose), []
    speaks = detect_placement().index == 0
    for number, member in enumerate(members, 1):
        if speaks:
            say(f"\n[{number}/{len(members)}] {member.varied}")
        try:
            statuses.append(launch(compose(member.overrides)))
        except Refusal as refusal:
            print_findings(refusal.findings if speaks else [])
            statuses.append(Exit.REFUSED)
        if statuses[-1] == Exit.STOPPED:
            break
    if speaks:
        say()
        print_table(["run", "settings", "status", "held-out"], map(_row, members, statuses))
    return statuses[0] if len(set(statuses)) == 1 else Exit.STOPPED if Exit.STOPPED in statuses else Exit.FAILED


def _row(member: Member, status: Exit) -> list[str]:
    evaluations = list(by_step(RunFolder(member.folder).events(), "eval").values())
    result = describe_evaluation(evaluations[-1]) if evaluations and status == Exit.DONE else ""
    return [str(member.folder), member.varied, OUTCOMES[status], result]
