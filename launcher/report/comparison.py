"""Shows what `compare` has found: in the terminal, and on one page with the runs' curves."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from ftlaunch.common.outputs import Output
from ftlaunch.common.serialization import from_json
from ftlaunch.common.terminal import print_findings, print_table, say, say_labelled
from ftlaunch.config.keys import spelled
from ftlaunch.findings import Finding, Refusal, warning
from ftlaunch.report.charts import Chart, overlaid
from ftlaunch.report.curves import Curves, held_out
from ftlaunch.report.html import render
from ftlaunch.report.scores import figure, span
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import history_of, settings_of

OWN_TO_EACH_RUN = ("run.dir", "checkpoint.mirror")
Comparison = dict[str, Any]


def with_settings(comparison: Comparison) -> Comparison:
    """Gives each run the `settings` in which the runs differ."""
    settings = [settings_of(RunFolder(Path(each["run"]))) for each in comparison["runs"]]
    keys = dict.fromkeys(key for each in settings for key in each if key not in OWN_TO_EACH_RUN)
    of_runs = list(filter(None, settings))  # A model that was named without a run has none.
    differing = [key for key in keys if any(each.get(key) != of_runs[0].get(key) for each in of_runs)]
    runs = [
        {"run": run["run"], "settings": {key: own.get(key) for key in differing}, **run}
        for run, own in zip(comparison["runs"], settings, strict=True)
    ]
    return comparison | {"runs": runs}


def _against_the_best(comparison: Comparison, run: dict[str, Any]) -> tuple[str, str]:
    """A verdict, and the difference that it rests on."""
    name = comparison["measure"]
    if run["run"] == comparison["best"]:
        return "best", ""
    if not (gap := run["differences"].get(name)):
        return "not tested", ""
    figures = f"{figure(name, gap['mean'], '+')} ({span(name, gap['interval'], '+')})"
    return "really worse" if gap["is_real"] else "within chance", figures


def _verdict(comparison: Comparison) -> str:
    name = comparison["measure"]
    others = [run for run in comparison["runs"] if run["run"] != comparison["best"]]
    close = [run["run"] for run in others if not run["differences"].get(name, {}).get("is_real")]
    basis = f"by {name}" if name.startswith("benchmarks/") else f"by {name} on {comparison['rows']:,} rows"
    if any(run["seen"] for run in comparison["runs"]):
        basis += ", some of which were trained on"
    best = next(run for run in comparison["runs"] if run["run"] == comparison["best"])
    tied = [run["run"] for run in others if run["scores"][name] == best["scores"][name]]
    if tied:
        return f"{basis}; it ties with {', '.join(tied)}"
    if not close:
        return f"{basis}; its lead is real"
    return f"{basis}; its lead over {', '.join(close) if len(close) < 4 else f'{len(close)} others'} may be chance"


def print_comparison(comparison: Comparison, page: Path | None) -> None:
    print_findings(from_json(list[Finding], comparison["findings"]))
    runs = comparison["runs"]
    deciding = comparison["measure"]
    keys = list(runs[0]["settings"])
    names = list(dict.fromkeys([deciding, *runs[0]["scores"]]))
    rows = [["run", *keys, *names, "against the best", "95% interval"]]
    for run in runs:
        settings = [" ".join(spelled(run["settings"][key]).split())[-40:] for key in keys]
        verdict, figures = _against_the_best(comparison, run)
        rows.append([run["run"], *settings, *(figure(name, run["scores"][name]) for name in names), verdict, figures])
    if len(runs) < 4:
        header, *body = zip(*rows, strict=True)
        print_table(["", *header[1:]], body)
    else:  # Many runs fit only beneath each other, and then without their lesser measures.
        kept = [at for at, name in enumerate(rows[0]) if name not in names or name in (deciding, "loss")]
        print_table([rows[0][at] for at in kept], ([row[at] for at in kept] for row in rows[1:]))
    say()
    say_labelled("best", f"{comparison['best']}, {_verdict(comparison)}")
    if page:
        say_labelled("page", str(page))


def page_beside(runs: list[Path]) -> Path:
    folders = {run.parent for run in runs}
    return (folders.pop() if len(folders) == 1 else Path()) / "comparison.html"


def write_comparison(comparison: Comparison, page: Path, overwrite: bool = False) -> Path | None:
    """Returns None, with a warning among the findings, if the page cannot be written."""
    runs = comparison["runs"]
    deciding = comparison["measure"]
    names = list(dict.fromkeys([deciding, *runs[0]["scores"]]))
    described = [
        run
        | {
            "verdict": _against_the_best(comparison, run),
            "cells": [(figure(name, run["scores"][name]), span(name, run["intervals"].get(name))) for name in names],
        }
        for run in runs
    ]
    text = render(
        "comparison.html.jinja",
        comparison=comparison,
        runs=described,
        names=[name.replace("_", " ") for name in names],
        verdict=_verdict(comparison).replace(deciding, deciding.replace("_", " "), 1),
        charts=list(_charts([RunFolder(Path(run["run"])) for run in runs])),
    )
    try:
        Output(page, overwrite).write_text(text)
    except Refusal as refusal:
        comparison["findings"] += [vars(replace(finding, level="warning")) for finding in refusal.findings]
        return None
    except OSError as problem:
        failure = warning("access", f"{page} cannot be written: {problem.strerror}", "name another with -o")
        comparison["findings"].append(vars(failure))
        return None
    return page


def _charts(runs: list[RunFolder]) -> Iterator[list[Chart]]:
    curves = list(map(Curves, runs))
    histories = list(map(history_of, runs))
    name = "reward" if any(len(each["reward"]) for each in curves) else "loss"
    for title, caption, points, marks in (
        (name.capitalize(), "lines in training, dots held out", name, [held_out(each, name) for each in histories]),
        ("Learning rate", "by step", "lr", []),
        ("Gradient norm", "before clipping", "grad_norm", []),
    ):
        if any(len(each[points]) for each in curves):
            yield overlaid(title, caption, [each[points] for each in curves], marks, wide=points == name)
