"""Shows how a run is going, or a table of the runs under runs/."""

from dataclasses import asdict
from pathlib import Path

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import print_json, say
from ftlaunch.findings import Exit
from ftlaunch.report.status import find_runs, print_status, print_status_table, run_status
from ftlaunch.run.folder import RUNS, RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("status", __doc__, json=True)
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run folder, or a folder of runs")
    arguments = parser.parse(argv)
    folder = RunFolder(Path(arguments.run).expanduser() if arguments.run else RUNS)
    runs = [] if folder.has_record() else find_runs(folder.path)
    if arguments.run and not runs:
        # A run that is still checking its data holds the lock, and has no record yet.
        is_partial = folder.events_file.exists() or ((folder.path / ".lock").exists() and folder.is_in_use())
        status = run_status(folder if is_partial else RunFolder.open(folder.path, or_command=True))
        print_json(asdict(status)) if arguments.json else print_status(status)
    elif arguments.json:
        print_json([asdict(run_status(run)) for run in runs])
    elif runs:
        print_status_table(runs)
    else:
        say(f"There are no runs under {RUNS}/. For one elsewhere: ftlaunch status RUN")
    return Exit.DONE
