"""Scores the original and the tuned model on held-out rows, or on data.eval_path=FILE, and shows what went wrong."""

import sys
from contextlib import redirect_stdout, suppress

from ftlaunch.commands.options import Parser, open_trained
from ftlaunch.common.terminal import findings_json, print_findings, print_json, say, say_waiting
from ftlaunch.findings import Exit, refuse
from ftlaunch.report.page import write_report
from ftlaunch.report.scores import print_evaluation
from ftlaunch.run.card import refresh_scores
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("eval", __doc__, json=True)
    parser.add_argument("run", metavar="RUN")
    parser.add_overrides()
    parser.add_argument("--step", type=int, help="use this checkpoint")
    searched = "search so many training rows for wrong labels; 0 for none; default: those of a million tokens"
    parser.add_argument("--suspects", type=int, metavar="ROWS", help=searched)
    arguments = parser.parse(argv)
    if (arguments.suspects or 0) < 0:
        raise refuse("usage", "--suspects is out of range", "give a number of rows, or 0")
    run = RunFolder.open(arguments.run)
    run.config(arguments.overrides)  # A mistake in them need not wait for torch.

    say_waiting("loading the model")
    from ftlaunch.evaluation.eval_rows import scoring_config
    from ftlaunch.evaluation.evaluation import Evaluation  # These import torch.

    config = scoring_config(run, arguments.overrides)
    with redirect_stdout(sys.stderr):  # Users' rewards and metrics may print.
        evaluation = Evaluation(open_trained(run, config, arguments.step), arguments.suspects)
        print_findings(evaluation.findings)
        said = len(evaluation.findings)
        result = evaluation.run()
        print_findings(evaluation.findings[said:])
    report = None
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
