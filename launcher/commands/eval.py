"""Scores the original and the tuned model on the held-out rows, or on data.eval_path=FILE."""

import sys
from contextlib import redirect_stdout

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import findings_json, print_findings, print_json, print_table, say
from ftlaunch.findings import Exit
from ftlaunch.report.page import score_rows
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("eval", __doc__, json=True)
    parser.add_argument("run", metavar="RUN")
    parser.add_overrides()
    parser.add_argument("--step", type=int, help="use this checkpoint")
    arguments = parser.parse(argv)
    run = RunFolder.open(arguments.run)
    config = run.config(arguments.overrides)

    from ftlaunch.inference.evaluation import Evaluation  # These import torch.
    from ftlaunch.inference.models import TrainedRun

    with redirect_stdout(sys.stderr):  # Users' rewards and metrics may print.
        evaluation = Evaluation(TrainedRun.open(run, config, arguments.step))
        print_findings(evaluation.findings)
        result = evaluation.run()
    if arguments.json:
        print_json(findings_json(evaluation.findings) | result)
    else:
        rows = [
            [name, *(f"{mean} ({ends})" if ends else mean for mean, ends in cells)]
            for name, cells in score_rows(result)
        ]
        print_table(["", "original", "tuned"], rows)
        say(f"\n{result['rows']:,} rows, with 95% intervals. Every answer is in {result['answers']}")
    return Exit.DONE
