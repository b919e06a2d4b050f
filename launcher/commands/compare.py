"""Scores several runs on the same rows, names the best, and says whether its lead is real."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from ftlaunch.commands.options import Parser
from ftlaunch.common.outputs import Output
from ftlaunch.common.terminal import print_json, say_waiting
from ftlaunch.config.overrides import keys_set_by
from ftlaunch.findings import Exit, Finding, note, refuse
from ftlaunch.inference.naming import holds_model, named_run
from ftlaunch.report.comparison import page_beside, print_comparison, with_settings, write_comparison
from ftlaunch.report.status import find_runs
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.protection import check_outside_runs


def main(argv: list[str]) -> int:
    parser = Parser("compare", __doc__, json=True)
    parser.add_argument(
        "words", metavar="RUN", nargs="+", help="a run, a sweep's folder or a model; or data.eval_path=FILE"
    )
    parser.add_argument("--by", metavar="MEASURE", help="the measure that decides; default: the task's own")
    parser.add_argument("-o", "--out", type=Path, help="the page; default: comparison.html beside the runs")
    parser.add_argument("--overwrite", action="store_true", help="replace a page that is yours, or that you edited")
    arguments = parser.parse(argv)
    overrides = [word for word in arguments.words if "=" in word and not Path(word).is_dir()]
    named, notes = _runs_and_models([word for word in arguments.words if word not in overrides])
    runs = [each for each in named if isinstance(each, RunFolder)]
    if arguments.out and arguments.out.suffix.lower() not in (".html", ".htm"):
        raise refuse("usage", f"{arguments.out} is not the name of a page", "end it in .html")
    out = arguments.out.expanduser() if arguments.out else page_beside([run.path for run in runs])
    check_outside_runs(out, runs)
    if arguments.out:
        Output(out, arguments.overwrite).check()
    if runs:
        runs[0].config(overrides)  # A mistake in them need not wait for torch.
    elif "data.eval_path" not in keys_set_by(overrides):
        raise refuse("usage", "models have no held-out rows of their own", "name a file with data.eval_path=FILE")

    say_waiting("opening the runs")
    from ftlaunch.evaluation.comparison import compare_runs
    from ftlaunch.inference.given_models import folder_for

    # A model is asked as the first run was. The overrides that choose rows are applied when they are scored.
    settings = [word for word in overrides if not word.startswith(("data.limit=", "data.eval_size="))]
    like = runs[0] if runs else None
    paths = [(each if isinstance(each, RunFolder) else folder_for(each, settings, like)).path for each in named]

    with redirect_stdout(sys.stderr):  # Users' rewards and metrics may print.
        comparison = with_settings(compare_runs(paths, overrides, arguments.by))
    comparison["findings"] += map(vars, notes)
    page = write_comparison(comparison, out, arguments.overwrite)
    if arguments.json:
        print_json(comparison | {"page": page and str(page)})
    else:
        print_comparison(comparison, page)
    return Exit.DONE


def _runs_and_models(words: list[str]) -> tuple[list[RunFolder | str], list[Finding]]:
    """Returns each run once, with those of sweeps, and the names of the models."""
    named: dict[Path, RunFolder | str] = {}
    notes = []
    for word in words:
        path = Path(word).expanduser()
        members = [] if RunFolder(path).exists() or holds_model(path) else find_runs(path)
        if not members:
            run = named_run(word)
            named[(run.path if run else path).resolve()] = run or word
        for run in sorted(members, key=lambda each: (len(str(each.path)), each.path)):
            if run.exists() and run.model.exists():
                named[run.path.resolve()] = run
            else:
                notes.append(note("run", f"{run.path} has no result, and is left out"))
    if len(named) < 2:
        raise refuse("usage", "a comparison needs two runs with a result, or models", "for one, use `ftlaunch eval`")
    return list(named.values()), notes
