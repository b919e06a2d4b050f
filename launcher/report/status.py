"""Where a run stands."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from ftlaunch.common.terminal import command_line, disk_size, duration, print_table, say_labelled
from ftlaunch.findings import Refusal
from ftlaunch.run.cleaning import bytes_of, spare_files
from ftlaunch.run.events import is_number
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History, history_of, settings_of
from ftlaunch.run.mirror_state import read_mirror_state
from ftlaunch.run.outcome import result_of
from ftlaunch.run.result import Remark, Result, visible_damage

State = Literal["running", "stopped", "dead", "failed", "finished", "damaged"]
ENDINGS: dict[str | None, State] = {"finished": "finished", "failed": "failed", "stopped": "stopped"}
RECENT_STEPS = 50
OF_A_COMMAND = ("diverged", "nonfinite", "never_stops", "inexact_resume", "code_changed", "crash")


@dataclass(frozen=True, kw_only=True)
class RunStatus:
    run: str
    status: State
    """`dead`: nothing runs it, and it recorded no end. `damaged`: see `problem`."""
    step: int = 0
    total_steps: int | None = None
    saved_step: int | None = None
    loss: float | None = None
    eval_loss: float | None = None
    reward: float | None = None
    tokens_per_second: float | None = None
    seconds: float = 0.0
    seconds_left: float | None = None
    lost_seconds: float = 0.0
    restarts: int = 0
    restart_causes: list[str] = field(default_factory=list)
    failures: list[dict[str, Any]] = field(default_factory=list)
    updated: float | None = None
    model: str | None = None
    recipe: str | None = None
    problem: str | None = None
    result_step: int | None = None
    """The step whose weights a finished run has kept. `eval_loss` and `warnings` are then theirs."""
    warnings: list[Remark] = field(default_factory=list)
    """About the result, and about a mirror that is behind."""
    disk_bytes: int = 0
    spare_bytes: int = 0
    """What `ftlaunch clean` would free."""


def find_runs(folder: Path) -> list[RunFolder]:
    """Those in `folder` and, as a sweep keeps them, one level further down."""
    patterns = ("*/run.json", "*/events.jsonl", "*/*/run.json")
    return [RunFolder(path) for path in sorted({file.parent for each in patterns for file in folder.glob(each)})]


def run_status(run: RunFolder, is_running: bool | None = None) -> RunStatus:
    if is_running is None:
        is_running = run.is_in_use()  # Asked first: a run that ends in between has by then written its end.
    try:
        status = status_from(run, history_of(run), is_running)
        spare = bytes_of(spare_files(run)) if status.status == "finished" else 0
        status = replace(status, disk_bytes=bytes_of(_files_in(run.path)), spare_bytes=spare)
    except OSError as problem:
        return RunStatus(run=str(run.path), status="damaged", problem=str(problem))
    return replace(status, warnings=[*status.warnings, *_mirror_warnings(run, is_running)])


def _files_in(folder: Path) -> Iterator[Path]:
    """Unlike `rglob`, it passes over a folder that is removed meanwhile."""
    return (Path(parent) / name for parent, _, names in os.walk(folder) for name in names)


def _mirror_warnings(run: RunFolder, is_running: bool) -> list[Remark]:
    state = read_mirror_state(run)
    if not state or not settings_of(run).get("checkpoint.mirror"):
        return []
    findings = state.warnings(run, is_running)
    return [Remark(code=each.code, message="; ".join(filter(None, (each.message, each.fix)))) for each in findings]


def status_from(run: RunFolder, history: History, is_running: bool) -> RunStatus:
    state = "running" if is_running else ENDINGS.get(history.ending, "dead")
    total, problem = _total_steps(run)
    if state == "dead" and not history.attempts and run.is_finished():
        state = "finished"  # Its history is lost.
    result = _result(run) if state == "finished" else None
    if result and (damage := visible_damage(run.model)):
        problem = f"{run.model}: {damage}; `{command_line('ftlaunch', 'resume', run.path)}` writes it again"
    if problem and not is_running:
        state = "damaged"
    step = result.last_step if result else history.step
    evaluations = [result.tuned] if result else [history.evaluations[each] for each in sorted(history.evaluations)]
    recent = [history.steps[each] for each in sorted(history.steps) if each <= step][-RECENT_STEPS:]
    pace = statistics.fmean(event["seconds"] for event in recent) if recent else 0
    tokens = [event["tokens"] for event in recent if is_number(event.get("tokens"))]
    settings = settings_of(run)
    is_over = state == "finished" or bool(result)
    return RunStatus(
        run=str(run.path),
        status=state,
        step=step,
        total_steps=total,
        saved_step=max(history.checkpoints, default=None),
        loss=_latest(recent, "loss"),
        eval_loss=_latest(evaluations, "loss"),
        reward=_latest(recent, "reward"),
        tokens_per_second=round(statistics.fmean(tokens) / pace, 1) if tokens and pace else None,
        seconds=round(history.seconds, 1),
        seconds_left=round(pace * max(0, total - step), 1) if total and pace and not is_over else None,
        lost_seconds=round(history.lost_seconds, 1),
        restarts=len(history.restarts),
        restart_causes=history.restarts,
        failures=[
            {name: failure.get(name) for name in ("step", "cause", "action", "message", "fix")}
            for failure in history.failures
        ],
        updated=history.updated,
        model=str(settings["model.name"]) if "model.name" in settings else None,
        recipe=str(settings["recipe"]) if "recipe" in settings else None,
        problem=problem,
        result_step=result.step if result else None,
        warnings=result.warnings if result else command_warnings(history) if run.is_command() else [],
    )


def command_warnings(history: History) -> list[Remark]:
    """Returns the warnings that cast doubt on what a command of one's own has trained."""
    doubts = (each for each in history.remarks if each["event"] == "warning" and each.get("code") in OF_A_COMMAND)
    return list(dict.fromkeys(Remark(code=each["code"], message=each["message"]) for each in doubts))


def _result(run: RunFolder) -> Result | None:
    try:
        return result_of(run)
    except Refusal:  # `_total_steps` names the damage.
        return None


def reservations(kept: int | None, last: int, warnings: list[Remark]) -> str:
    """What a table adds to `finished`."""
    parts = [f"kept step {kept:,}"] if kept not in (None, last) else []
    parts += dict.fromkeys(each.code for each in warnings)
    return f" ({', '.join(parts)})" if parts else ""


def _total_steps(run: RunFolder) -> tuple[int | None, str | None]:
    try:
        total = (run.command_record() if run.is_command() else run.record()).total_steps
    except (Refusal, OSError) as problem:
        return None, str(problem)
    return (
        (total, None)
        if is_number(total) or run.is_command()
        else (None, f"{run.path / 'run.json'} is damaged: total_steps")
    )


def _latest(events: list[dict[str, Any]], name: str) -> float | None:
    return events[-1][name] if events and is_number(events[-1].get(name)) else None


def counted(causes: list[str]) -> str:
    return ", ".join(f"{cause} x{count}" if count > 1 else cause for cause, count in Counter(causes).most_common())


def _progress(status: RunStatus) -> str:
    return f"{status.step:,}/{status.total_steps:,}" if status.total_steps else f"{status.step:,}"


def _ago(then: float | None) -> str:
    if then is None:
        return "-"
    seconds = max(0, time.time() - then)
    return f"{seconds // 86400:.0f} days ago" if seconds > 2 * 86400 else f"{duration(seconds)} ago"


def held_out_score(status: RunStatus) -> float | None:
    """Returns the held-out loss, or the held-out reward, which is stored as a loss with its sign turned."""
    if status.eval_loss is None or status.reward is None:
        return status.eval_loss
    return 0 - status.eval_loss  # Unlike a bare minus, this gives no -0.


def progress_line(status: RunStatus) -> str:
    """Says in one line how a run is going."""
    figures = {"loss": status.loss, "reward": status.reward}
    parts = [f"step {_progress(status)}", *(f"{name} {each:.3f}" for name, each in figures.items() if each is not None)]
    return "  ".join(parts + [f"restarts: {counted(status.restart_causes)}"] * bool(status.restarts))


def print_status(status: RunStatus) -> None:
    meaning = {"dead": ": nothing runs it, and it recorded no end", "damaged": f": {status.problem}"}
    name = "loss" if status.reward is None else "reward"
    held_out = "" if status.eval_loss is None else f"held-out {name} {held_out_score(status):.3f}"
    figures = {"loss": status.loss, "reward": status.reward}
    latest = [f"{name} {value:.3f}" for name, value in figures.items() if value is not None]
    progress = [f"step {_progress(status)} after {duration(status.seconds)}"]
    if status.seconds_left is not None:
        progress.append(f"{duration(status.seconds_left)} left")
    if status.tokens_per_second:
        progress.append(f"{status.tokens_per_second:,.0f} tokens/s")
    lines = {
        "run": status.run,
        "status": status.status + meaning.get(status.status, ""),
        "model": ", ".join(filter(None, (status.model, status.recipe))) if status.model else "",
        "progress": ", ".join(progress),
        "latest": ", ".join(filter(None, (*latest, "" if status.result_step else held_out))),
        "result": f"the weights of step {status.result_step:,}, {held_out}".rstrip(", ") if status.result_step else "",
        "saved": f"step {status.saved_step:,}" if status.saved_step else "",
        "disk": disk_size(status.disk_bytes)
        + (f", of which `ftlaunch clean` frees {disk_size(status.spare_bytes)}" if status.spare_bytes else ""),
        "updated": _ago(status.updated) if status.updated else "",
        "restarts": f"{status.restarts} ({counted(status.restart_causes)})" if status.restarts else "",
    }
    if status.failures:
        last = status.failures[-1]
        lines["lost"] = f"{duration(status.lost_seconds)} to {len(status.failures)} failure(s)"
        lines["failure"] = f"{last['cause']} in step {last['step']}: {last['message']}"
        lines["fix"] = str(last["fix"] or "") if status.status == "failed" else ""
    if status.status in ("stopped", "dead", "failed"):
        lines["continue"] = command_line("ftlaunch", "resume", status.run)
    for label, text in lines.items():
        if text:
            say_labelled(label, text)
    for each in status.warnings:
        say_labelled("warning", each.message)


def print_status_table(runs: list[RunFolder]) -> None:
    statuses = [run_status(run) for run in runs]
    has_rewards = any(status.reward is not None for status in statuses)

    def row(status: RunStatus) -> list[str]:
        figures = [status.loss, held_out_score(status), *[status.reward] * has_rewards]
        is_timed = status.status == "running" and status.seconds_left is not None
        return [
            status.run,
            status.status
            + reservations(status.result_step, status.step, status.warnings)
            + (f" ({status.failures[-1]['cause']})" if status.status == "failed" and status.failures else ""),
            _progress(status),
            *("-" if value is None else f"{value:.3f}" for value in figures),
            duration(status.seconds_left or 0) if is_timed else "-",
            _ago(status.updated),
            disk_size(status.disk_bytes),
            counted(status.restart_causes) or "-",
        ]

    header = [
        "run",
        "status",
        "step",
        "loss",
        "held-out",
        *["reward"] * has_rewards,
        "left",
        "updated",
        "disk",
        "restarts",
    ]
    print_table(header, map(row, statuses))
