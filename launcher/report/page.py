"""`report.html`: one page with no scripts and no requests, for any run, however it ended."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ftlaunch.common.files import atomic_write
from ftlaunch.common.outputs import set_aside_if_users
from ftlaunch.common.terminal import command_line, duration, print_findings
from ftlaunch.config.tasks import figure_names
from ftlaunch.failures.causes import CAUSES
from ftlaunch.findings import Refusal, note
from ftlaunch.report.charts import Chart, chart, rate_chart
from ftlaunch.report.curves import Curves, held_out
from ftlaunch.report.html import render
from ftlaunch.report.scores import entries, score_rows
from ftlaunch.report.status import RunStatus, counted, status_from
from ftlaunch.run.evaluations import scorecards
from ftlaunch.run.events import Event
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import History, history_of, settings_of, stored
from ftlaunch.run.lr_search import read_search

MOST_LISTED = 50
REFRESH_SECONDS = 5
SMALL_CHARTS = {
    "lr": ("Learning rate", "by step"),
    "grad_norm": ("Gradient norm", "before clipping"),
    "speed": ("Speed", "tokens per second"),
    "memory_gib": ("Memory", "GiB"),
}
REWARD_CHARTS = {
    "entropy": ("Entropy", "of the sampled tokens"),
    "flat_groups": ("Groups without spread", "share"),
    "completion_tokens": ("Length", "tokens of a completion"),
    "cut_off": ("Cut off", "share of completions"),
    "turns": ("Turns", "of an episode"),
    "clipped": ("Clipped", "share of tokens"),
    "sampler_kl": ("Sampler against trainer", "KL divergence"),
    "kl": ("Distance from the reference", "KL divergence"),
    "retries": ("Retries", "of tools and rewards"),
}
OUTCOMES = {"retry": "tried again", "shrink": "went on with less memory", "stop": "stopped the run"}


def write_report(run: RunFolder) -> Path:
    page = report_page(run)
    file = run.path / "report.html"
    if kept := set_aside_if_users(file):
        print_findings([note("report", f"{file} may have been edited, so it is kept as {kept.name}")])
    atomic_write(file, page)
    return file


def report_page(run: RunFolder, *, reloads: bool = True) -> str:
    """Returns the page. That of a run which is under way `reloads` itself."""
    history = history_of(run)
    # A launch writes its report after its end, while it still holds the lock.
    status = status_from(run, history, is_running=not history.ending and run.is_in_use())
    record = stored(run.path / "run.json")
    evaluation = stored(run.eval_file)
    curves = Curves(run)
    return render(
        "page.html.jinja",
        name=run.path.absolute().name,
        status=status,
        refresh=REFRESH_SECONDS if reloads and status.status == "running" else None,
        started=history.started,
        resume=command_line("ftlaunch", "resume", run.path),
        figures=list(_figures(status, history, curves, _loss_name(run))),
        charts=[*_charts(history, curves), *_search_charts(run)],
        failures=[_explained(failure) for failure in history.failures[-MOST_LISTED:]],
        remarks=history.remarks[-MOST_LISTED:],
        samples=[sample for sample in stored(run.samples_file, list) if isinstance(sample, dict)],
        highlights=stored(run.highlights_file),
        evaluation=evaluation,
        scorecards=[(card, list(score_rows(card))) for card in scorecards(run)],
        **{key: entries(evaluation, key) for key in ("classes", "confusions", "mistakes", "suspects")},
        evaluate=command_line("ftlaunch", "eval", run.path) if run.model.exists() else "",
        plan=stored(run.path / "plan.json"),
        record=record,
        settings=settings_of(run),
    )


def _loss_name(run: RunFolder) -> str:
    settings = settings_of(run)
    return figure_names(str(settings.get("task")), str(settings.get("trainer"))).get("loss", "loss")


def _figures(status: RunStatus, history: History, curves: Curves, loss_name: str) -> Iterator[tuple[str, str, str]]:
    """A label, a figure and a line beneath it."""
    total = f"of {status.total_steps:,} " if status.total_steps else ""
    kept = status.result_step or status.step
    trained = f"kept, of {status.step:,} trained " if kept != status.step else total
    yield "Steps", f"{kept:,}", f"{trained}in {duration(status.seconds)}"
    measure = "loss" if status.reward is None else "reward"
    scored = [point for point in held_out(history, measure) if not status.result_step or point[0] <= kept]
    if len(points := scored or curves[measure]):
        since = f"from {points[0][1]:.3f}" if len(points) > 1 else f"at step {points[0][0]:,.0f}"
        name = loss_name if measure == "loss" else measure
        yield f"{'Held-out' if scored else 'Training'} {name}", f"{points[-1][1]:.3f}", since
    tokens = curves["tokens"][:, 1].sum()
    if tokens and (seconds := curves["seconds"][:, 1].sum()):
        yield "Tokens per second", f"{tokens / seconds:,.0f}", f"{tokens:,.0f} tokens"
    if len(memory := curves["memory_gib"]):
        yield "Peak memory", f"{memory[:, 1].max():.1f} GiB", "of the first process"
    causes = counted([failure["cause"] for failure in history.failures])
    yield "Lost to failures", duration(status.lost_seconds), causes or "there were none"


def _charts(history: History, curves: Curves) -> Iterator[list[Chart]]:
    if has_rewards := bool(len(rewards := curves["reward"])):
        yield chart("Reward", "mean of a step", rewards, held_out(history, "reward"), history, wide=True)
    # Where there are rewards, the held-out loss is only the reward with its sign turned.
    if len(losses := curves["loss"]):
        yield chart("Loss", "by step", losses, [] if has_rewards else held_out(history, "loss"), history, wide=True)
    rewards_first = sorted(curves.of_rewards, key=lambda name: not name.startswith("rewards/"))
    of_rewards = {
        name: REWARD_CHARTS.get(name, (name.removeprefix("rewards/"), "mean of a step")) for name in rewards_first
    }
    for name, (title, caption) in (of_rewards | SMALL_CHARTS).items():
        if len(points := curves[name]):
            yield chart(title, caption, points, [], history, wide=False)


def _search_charts(run: RunFolder) -> Iterator[list[Chart]]:
    with suppress(Refusal):  # A page is written whatever is damaged.
        search = read_search(run)
        if search and search.best:
            yield rate_chart([(each.lr, each.loss) for each in search.trials if each.loss is not None], search.chosen)


def _explained(failure: Event) -> Event:
    cause = CAUSES.get(failure["cause"])
    return failure | {
        "meaning": cause.meaning if cause else "",
        "outcome": OUTCOMES.get(str(failure.get("action")), ""),
        "fix": failure.get("fix") or (cause.fix if cause else ""),
    }
