"""`--multirun`: one run, in a folder of its own, for each combination of overrides."""

import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ftlaunch.cluster.placement import detect_placement
from ftlaunch.common.files import atomic_write, digest_of
from ftlaunch.common.secrets import anonymous_words
from ftlaunch.common.system import on_stop_signals
from ftlaunch.common.terminal import command_line, print_findings, print_table, say, say_labelled
from ftlaunch.config.overrides import expand_sweeps, split_override
from ftlaunch.config.schema import Config
from ftlaunch.config.storing import comparable
from ftlaunch.findings import Exit, Refusal, warning
from ftlaunch.launch.main import launch
from ftlaunch.processes.children import Children
from ftlaunch.processes.task import ChildTask
from ftlaunch.report.comparison import page_beside, print_comparison, with_settings, write_comparison
from ftlaunch.report.progress import describe_evaluation
from ftlaunch.report.status import reservations
from ftlaunch.run.folder import RUNS, RunFolder
from ftlaunch.run.outcome import result_of

OUTCOMES = {Exit.DONE: "finished", Exit.FAILED: "failed", Exit.REFUSED: "refused", Exit.STOPPED: "stopped"}
OUTCOMES[Exit.NODE_LOST] = "failed"
Compose = Callable[[Sequence[str]], Config]
COMPARE = ChildTask[[list[Path], list[str], str | None], dict[str, Any]](
    "ftlaunch.evaluation.comparison:compare_runs", "comparing the runs", seconds=6 * 3600, idle_seconds=600
)


@dataclass(frozen=True)
class Member:
    overrides: list[str]
    varied: str
    folder: Path


def _new_stem(words: Sequence[str]) -> str:
    """Names a sweep's folders. Several processes must each arrive at the same name."""
    place = detect_placement()
    if place.job:
        return f"sweep-{place.job}"
    if place.size > 1:
        return f"sweep-{digest_of(anonymous_words(words))[:8]}"
    return f"sweep-{time.strftime('%Y%m%d-%H%M%S')}"


def members_of(words: Sequence[str], compose: Compose, stem: str | None = None) -> list[Member]:
    """Lists a sweep's runs. Their folders are numbered: in `run.dir`, or else under runs/ after `stem`."""
    combinations = expand_sweeps(list(words))
    shared = [word for word in combinations[0] if all(word in each for each in combinations)]
    try:
        parent, mirror = (config := compose(shared)).run.dir, config.checkpoint.mirror
    except Refusal:
        if not _valid_configs(combinations, compose):  # Otherwise a swept key has made the shared ones valid.
            raise
        parent, mirror = map(dict(map(split_override, shared)).get, ("run.dir", "checkpoint.mirror"))
    stem = stem or _new_stem(words)
    members = []
    for number, overrides in enumerate(combinations):
        folder = Path(parent) / str(number) if parent else RUNS / f"{stem}-{number}"
        varied = " ".join(word for word in overrides if word not in shared)
        is_shared = mirror and "checkpoint.mirror=" not in varied
        own = [f"checkpoint.mirror={str(mirror).rstrip('/')}/{number}"] if is_shared else []
        members.append(Member([*overrides, *own, f"run.dir={folder}"], varied, folder))
    return members


def _bookmark(words: Sequence[str], compose: Compose) -> Path:
    """The file that names this sweep's folders until it has come to its end."""
    configs = _valid_configs(expand_sweeps(list(words)), compose)
    return RUNS / f".sweep-{digest_of([asdict(comparable(config)) for config in configs])}"


def _valid_configs(combinations: list[list[str]], compose: Compose) -> list[Config]:
    configs = []
    for overrides in combinations:
        with suppress(Refusal):
            configs.append(compose(overrides))
    return configs


def run_sweep(words: Sequence[str], compose: Compose) -> Exit:
    """Runs each member in turn. The same command continues a sweep that was stopped or killed."""
    place = detect_placement()
    bookmark = _bookmark(words, compose)
    stem = bookmark.read_text(encoding="utf-8") if bookmark.exists() else _new_stem(words)
    members = members_of(words, compose, stem)
    statuses = []
    speaks = place.index == 0
    if speaks and members[0].folder.name.startswith(stem):
        RUNS.mkdir(exist_ok=True)
        atomic_write(bookmark, stem)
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
        if Exit.STOPPED in statuses:
            say_labelled("stopped", "the same command continues the whole sweep")
        else:
            bookmark.unlink(missing_ok=True)
            _compare(
                [member.folder for member, status in zip(members, statuses, strict=True) if status == Exit.DONE], stem
            )
    return statuses[0] if len(set(statuses)) == 1 else Exit.STOPPED if Exit.STOPPED in statuses else Exit.FAILED


def _compare(runs: list[Path], stem: str) -> None:
    """The runs have finished, whatever becomes of this."""
    if len(runs) < 2:
        return
    again = command_line("ftlaunch", "compare", *runs)
    say()
    say_labelled("comparing", "the finished runs on their held-out rows; Ctrl-C skips it")
    on_stop_signals(signal.default_int_handler)
    try:
        with Children(["ftlaunch.evaluation.comparison"]) as children:
            comparison = with_settings(children.run(COMPARE(runs, [], None)))
    except Refusal as refusal:
        print_findings([warning("compare", f"the runs were not compared: {refusal}", f"{again} data.eval_path=FILE")])
    except KeyboardInterrupt:
        say_labelled("skipped", f"for later: {again}")
    else:
        page = RUNS / f"{stem}.html" if runs[0].name.startswith(stem) else page_beside(runs)
        print_comparison(comparison, write_comparison(comparison, page))


def _row(member: Member, status: Exit) -> list[str]:
    result = result_of(RunFolder(member.folder)) if status == Exit.DONE else None
    figures = describe_evaluation(result.tuned) if result and result.tuned else ""
    remark = reservations(result.step, result.last_step, result.warnings) if result else ""
    return [str(member.folder), member.varied, OUTCOMES[status] + remark, figures]
