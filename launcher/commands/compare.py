"""Scores several runs on the same rows, names the best, and says whether its lead is real."""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from ftlaunch.commands.options import Parser
from ftlaunch.common.outputs import Output
from ftlaunch.common.terminal import print_json, say_waiting
from ftlaunch.findings import Exit, Finding, note, refuse
from ftlaunch.report.comparison import page_beside, print_comparison, with_settings, write_comparison
from ftlaunch.report.status import find_runs
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.protection import check_outside_runs


def main(argv: list[str]) -> int:
    parser = Parser("compare", __doc__, json=True)
    parser.add_argument("words", metavar="RUN", nargs="+", help="a run or a sweep's folder; or data.eval_path=FILE")
    parser.add_argument("--by", metavar="MEASURE", help="the measure that decides; default: the task's own")
    parser.add_argument("-o", "--out", type=Path, help="the page; default: comparison.html beside the runs")
    parser.add_argument("--overwrite", action="store_true", help="replace a page that is yours, or that you edited")
    arguments = parser.parse(argv)
    overrides = [word for word in arguments.words if "=" in word and not Path(word).is_dir()]
    runs, notes = _runs([word for word in arguments.words if word not in overrides])
    if arguments.out and arguments.out.suffix.lower() not in (".html", ".htm"):
        raise refuse("usage", f"{arguments.out} is not the name of a page", "end it in .html")
    paths = [run.path for run in runs]
    out = arguments.out.expanduser() if arguments.out else page_beside(paths)
    check_outside_runs(out, runs)
    if arguments.out:
        Output(out, arguments.overwrite).check()
    runs[0].config(overrides)  # A mistake in them need not wait for torch.

    say_waiting("opening the runs")
    from ftlaunch.evaluation.comparison import compare_runs

    with redirect_stdout(sys.stderr):  # Users' rewards and metrics may print.
        comparison = with_settings(compare_runs(paths, overrides, arguments.by))
    comparison["findings"] += map(vars, notes)
    page = write_comparison(comparison, out, arguments.overwrite)
    if arguments.json:
        print_json(comparison | {"page": page and str(page)})
    else:
        print_comparison(comparison, page)
    return Exit.DONE


def _runs(words: list[str]) -> tuple[list[RunFolder], list[Finding]]:
    runs = {}
    notes = []
    for path in (Path(word).expanduser() for word in words):
        members = [] if RunFolder(path).exists() else find_runs(path)
        for run in sorted(members, key=lambda each: (len(str(each.path)), each.path)) or [RunFolder.open(path)]:
            if members and not (run.exists() and run.model.exists()):
                notes.append(note("run", f"{run.path} has no result, and is left out"))
            else:
                runs[run.path.resolve()] = run
    if len(runs) < 2:
        raise refuse("usage", "a comparison needs two runs with a result", "for one run, use `ftlaunch eval`")
    return list(runs.values()), notes
