"""Scores the original and the tuned model on held-out rows, or on data.eval_path=FILE, and shows what went wrong."""

import sys
from contextlib import redirect_stdout, suppress

from ftlaunch.commands.options import Parser, open_run_or_model, open_trained
from ftlaunch.common.terminal import findings_json, print_findings, print_json, say, say_waiting
from ftlaunch.config.overrides import keys_set_by
from ftlaunch.findings import Exit, refuse
from ftlaunch.inference.naming import named_run
from ftlaunch.report.page import write_report
from ftlaunch.report.scores import print_evaluation
from ftlaunch.run.card import refresh_scores
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("eval", __doc__, json=True)
    parser.add_run_or_model()
    parser.add_overrides()
    parser.add_argument("--step", type=int, help="use this checkpoint")
    searched = "search so many training rows for wrong labels; 0 for none; default: a sample"
    parser.add_argument("--suspects", type=int, metavar="ROWS", help=searched)
    arguments = parser.parse(argv)
    if (arguments.suspects or 0) < 0:
        raise refuse("usage", "--suspects is out of range", "give a number of rows, or 0")
    overrides = arguments.overrides
    run = named_run(arguments.run)
    is_run = run is not None
    if not run:
        run, overrides = _open_model(arguments.run, overrides)
    run.config(overrides)  # A mistake in them need not wait for torch.

    say_waiting("loading the model")
    from ftlaunch.evaluation.eval_rows import scoring_config
    from ftlaunch.evaluation.evaluation import Evaluation  # These import torch.

    config = scoring_config(run, overrides)
    with redirect_stdout(sys.stderr):  # Users' rewards and metrics may print.
        evaluation = Evaluation(open_trained(run, config, arguments.step), arguments.suspects if is_run else 0)
        print_findings(evaluation.findings)
        said = len(evaluation.findings)
        result = evaluation.run()
        print_findings(evaluation.findings[said:])
    report = None
    if is_run:
        with suppress(OSError):  # The run may be read-only.
            report = write_report(run)
            refresh_scores(run)
    if arguments.json:
        print_json(findings_json(evaluation.findings) | result)
    else:
        print_evaluation(result)
        if report:
            say(f"The longer lists are in {report}")
    return Exit.DONE


def _open_model(name: str, overrides: list[str]) -> tuple[RunFolder, list[str]]:
    """Opens a model without a run. Also returns the overrides that are left for choosing the scored rows."""
    keys = set(keys_set_by(overrides))
    if keys & {"data.path", "data.sources"}:  # They split the data as a training would, which needs doing only once.
        left = [word for word in overrides if word.startswith("data.eval_path=") or not word.startswith("data.")]
        return open_run_or_model(name, overrides), left
    if not keys & {"data.eval_path", "eval.benchmarks"}:
        fix = "name a file with data.eval_path=FILE, or with data.path=FILE for the rows that a run would hold out"
        raise refuse("usage", f"{name} is a model, which has no held-out rows of its own", fix)
    return open_run_or_model(name, [word for word in overrides if not word.startswith("data.limit=")]), overrides
