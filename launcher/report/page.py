"""`report.html`: one page with no scripts and no requests, for any run, however it ended."""

from collections.abc import Iterator
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import ChainableUndefined, Environment, FileSystemLoader, Template

from ftlaunch.common.files import atomic_write
from ftlaunch.common.secrets import redacted
from ftlaunch.common.terminal import command_line, duration, printable
from ftlaunch.config.keys import spelled
from ftlaunch.failures.causes import CAUSES
from ftlaunch.report.charts import Chart, chart
from ftlaunch.report.curves import Curves
from ftlaunch.report.status import RunStatus, counted, status_from
from ftlaunch.run.events import Event, is_number
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History, history_of, settings_of, stored

MOST_LISTED = 50
LONGEST_TEXT = 4000
OUTCOMES = {"retry": "tried again", "shrink": "went on with less memory", "stop": "stopped the run"}


def write_report(run: RunFolder) -> Path:
    history = history_of(run)
    # A launch writes its report after its end, while it still holds the lock.
    status = status_from(run, history, is_running=not history.ending and run.is_in_use())
    record = stored(run.path / "run.json")
    evaluation, curves = stored(run.eval_file), Curves(run)
    page = _template().render(
        name=run.path.absolute().name,
        status=status,
        started=history.started,
        resume=command_line("ftlaunch", "resume", run.path),
        figures=list(_figures(status, history, curves)),
        charts=list(_charts(history, curves)),
        failures=[_explained(failure) for failure in history.failures[-MOST_LISTED:]],
        remarks=history.remarks[-MOST_LISTED:],
        samples=[sample for sample in stored(run.samples_file, list) if isinstance(sample, dict)],
        evaluation=evaluation,
        measures=[(name.replace("_", " "), cells) for name, cells in score_rows(evaluation)],
        plan=stored(run.path / "plan.json"),
        record=record,
        settings=settings_of(run),
    )
    file = run.path / "report.html"
    atomic_write(file, page)
    return file


@cache
def _template() -> Template:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=ChainableUndefined,
        finalize=_shown,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "clipped": _clipped, "date": _date, "setting": spelled}
    return environment.get_template("page.html.jinja")


def _shown(value: Any) -> Any:
    """Redacts secrets: reports get passed around, and an error message can quote a token."""
    return printable(redacted(value.replace("\r\n", "\n"))) if type(value) is str else value


def _clipped(value: Any) -> str:
    text = "" if value is None else str(value)
    return text if len(text) <= LONGEST_TEXT else f"{text[:LONGEST_TEXT]} ... ({len(text):,} characters)"


def _date(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M} UTC"


def _held_out(history: History, name: str) -> list[tuple[int, float]]:
    return [(step, event[name]) for step, event in sorted(history.evaluations.items()) if is_number(event.get(name))]


def _figures(status: RunStatus, history: History, curves: Curves) -> Iterator[tuple[str, str, str]]:
    """A label, a figure and a line beneath it."""
    total = f"of {status.total_steps:,} " if status.total_steps else ""
    kept = status.result_step or status.step
    trained = f"kept, of {status.step:,} trained " if kept != status.step else total
    yield "Steps", f"{kept:,}", f"{trained}in {duration(status.seconds)}"
    measure = "loss" if status.reward is None else "reward"
    held_out = [point for point in _held_out(history, measure) if not status.result_step or point[0] <= kept]
    if len(points := held_out or curves[measure]):
        since = f"from {points[0][1]:.3f}" if len(points) > 1 else f"at step {points[0][0]:,.0f}"
        yield f"{'Held-out' if held_out else 'Training'} {measure}", f"{points[-1][1]:.3f}", since
    tokens = curves["tokens"][:, 1].sum()
    if seconds := curves["seconds"][:, 1].sum():
        yield "Tokens per second", f"{tokens / seconds:,.0f}", f"{tokens:,.0f} tokens"
    if len(memory := curves["memory_gib"]):
        yield "Peak memory", f"{memory[:, 1].max():.1f} GiB", "of the first process"
    causes = counted([failure["cause"] for failure in history.failures])
    yield "Lost to failures", duration(status.lost_seconds), causes or "there were none"


def _charts(history: History, curves: Curves) -> Iterator[Chart]:
    if has_rewards := bool(len(rewards := curves["reward"])):
        yield chart("Reward", "mean of a step", rewards, _held_out(history, "reward"), history, wide=True)
    # Where there are rewards, the held-out loss is only the reward with its sign turned.
    if len(losses := curves["loss"]):
        yield chart("Loss", "by step", losses, [] if has_rewards else _held_out(history, "loss"), history, wide=True)
    for title, caption, name in (("Speed", "tokens per second", "speed"), ("Memory", "GiB", "memory_gib")):
        if len(points := curves[name]):
            yield chart(title, caption, points, [], history, wide=False)


def _explained(failure: Event) -> Event:
    cause = CAUSES.get(failure["cause"])
    return failure | {
        "meaning": cause.meaning if cause else "",
        "outcome": OUTCOMES.get(str(failure.get("action")), ""),
        "fix": failure.get("fix") or (cause.fix if cause else ""),
    }


def _part(tree: Any, *keys: str) -> dict[str, Any]:
    for key in keys:
        tree = tree.get(key) if isinstance(tree, dict) else None
    return tree if isinstance(tree, dict) else {}


def score_rows(evaluation: dict[str, Any]) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """Each measure of `eval.json`, with its value and interval for the original and the tuned model."""

    def cell(side: str, name: str) -> tuple[str, str]:
        form = "{:.1%}" if name.endswith(("exact_match", "accuracy")) else "{:.3f}"
        value, ends = _part(evaluation, side).get(name), _part(evaluation, "intervals", side).get(name)
        interval = " to ".join(map(form.format, filter(is_number, ends))) if isinstance(ends, list | tuple) else ""
        return form.format(value) if is_number(value) else "-", interval

    for name, value in _part(evaluation, "tuned").items():
        if is_number(value):
            yield name, [cell("original", name), cell("tuned", name)]
