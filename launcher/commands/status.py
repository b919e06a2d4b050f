"""Shows how a run is going, or a table of the runs under runs/."""

from dataclasses import asdict
from pathlib import Path

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import print_json, say
from ftlaunch.findings import Exit, refuse
from ftlaunch.report.status import find_runs, print_status, print_status_table, run_status
from ftlaunch.run.folder import RUNS, RunFolder

EXITS = {
    "finished": Exit.DONE,
    "running": Exit.STOPPED,
    "stopped": Exit.STOPPED,
    "failed": Exit.FAILED,
    "dead": Exit.FAILED,
    "damaged": Exit.FAILED,
}


def main(argv: list[str]) -> int:
    parser = Parser("status", __doc__, json=True)
    parser.add_argument("run", metavar="RUN", nargs="?", help="a run folder, or a folder of runs")
    parser.add_argument("--exit-status", action="store_true", help="exit as the run did: 0, 1, or 75 if unfinished")
    arguments = parser.parse(argv)
    folder = RunFolder(Path(arguments.run).expanduser() if arguments.run else RUNS)
    runs = [] if folder.has_record() else find_runs(folder.path)
    if arguments.run and not runs:
        # A run that is still checking its data holds the lock, and has no record yet.
        is_partial = folder.events_file.exists() or ((folder.path / ".lock").exists() and folder.is_in_use())
        status = run_status(folder if is_partial else RunFolder.open(folder.path, or_command=True))
        print_json(asdict(status)) if arguments.json else print_status(status)
        return EXITS[status.status] if arguments.exit_status else Exit.DONE
    if arguments.exit_status:
        raise refuse("usage", "--exit-status is that of one run", "name a run folder")
    if arguments.json:
        print_json([asdict(run_status(run)) for run in runs])
    elif runs:
        print_status_table(runs)
    else:
        say(f"There are no runs under {RUNS}/. For one elsewhere: ftlaunch status RUN")
    return Exit.DONE
