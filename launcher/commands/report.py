"""Writes RUN/report.html: curves, failures, the plan and samples on one page that needs no network."""

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import say
from ftlaunch.findings import Exit
from ftlaunch.report.page import write_report
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("report", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run folder")
    say(str(write_report(RunFolder.open(parser.parse(argv).run, or_command=True))))
    return Exit.DONE
