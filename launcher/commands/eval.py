"""Scores the original and the tuned model on the held-out rows, or on data.eval_path=FILE."""

import sys
from contextlib import redirect_stdout
from typing import Any

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import findings_json, print_findings, print_json, print_table, say
from ftlaunch.findings import Exit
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
    from ftlaunch.inference.models import TrainedRun, quiet_libraries

    quiet_libraries()
    with redirect_stdout(sys.stderr):  # Users' rewards and metrics may print.
        evaluation = Evaluation(TrainedRun.open(run, config, arguments.step))
        print_findings(evaluation.findings)
        result = evaluation.run()
    if arguments.json:
        print_json(findings_json(evaluation.findings) | result)
    else:
        names = [name for name, value in result["tuned"].items() if value is not None]
        rows = [[name, _cell(result, "original", name), _cell(result, "tuned", name)] for name in names]
        print_table(["", "original", "tuned"], rows)
        say(f"\n{result['rows']:,} rows, with 95% intervals. Every answer is in {result['answers']}")
    return Exit.DONE


def _cell(result: dict[str, Any], side: str, name: str) -> str:
    if name not in result[side]:
        return ""
    form = ".1%" if name == "exact_match" or name.endswith("accuracy") else ".3f"
    interval = result["intervals"][side].get(name)
    return f"{result[side][name]:{form}}" + (f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else "")
