"""Shows how a run is going, or a table of the runs under runs/."""

import time
from dataclasses import asdict
from pathlib import Path

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import out, print_json, say
from ftlaunch.findings import Exit, refuse
from ftlaunch.report.status import RunStatus, find_runs, print_status, print_status_table, progress_line, run_status
from ftlaunch.run.folder import RUNS, RunFolder

WATCH_SECONDS = 1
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
    parser.add_argument("--watch", action="store_true", help="follow one run until it ends")
    arguments = parser.parse(argv)
    folder = RunFolder(Path(arguments.run).expanduser() if arguments.run else RUNS)
    runs = [] if folder.has_record() else find_runs(folder.path)
    if arguments.run and not runs:
        # A run that is still checking its data holds the lock, and has no record yet.
        is_partial = folder.events_file.exists() or ((folder.path / ".lock").exists() and folder.is_in_use())
        run = folder if is_partial else RunFolder.open(folder.path, or_command=True)
        status = _watch(run, is_shown=not arguments.json) if arguments.watch else run_status(run)
        if arguments.json:
            print_json(asdict(status))
        else:
            print_status(status)
        return EXITS[status.status] if arguments.exit_status else Exit.DONE
    if arguments.exit_status or arguments.watch:
        raise refuse("usage", "--exit-status and --watch are for one run", "name a run folder")
    if arguments.json:
        print_json([asdict(run_status(run)) for run in runs])
    elif runs:
        print_status_table(runs)
    else:
        say(f"There are no runs under {RUNS}/. For one elsewhere: ftlaunch status RUN")
    return Exit.DONE


def _watch(run: RunFolder, is_shown: bool) -> RunStatus:
    """Returns the status once nothing runs the run. A terminal shows all of it meanwhile, and a log gets new lines."""
    last_line = ""
    while True:
        began = time.monotonic()
        status = run_status(run)
        if is_shown and out.is_terminal:
            out.clear()
        if status.status != "running":
            return status
        if is_shown and out.is_terminal:
            print_status(status)
        elif is_shown and progress_line(status) != last_line:
            say(last_line := progress_line(status))
        time.sleep(max(WATCH_SECONDS, 10 * (time.monotonic() - began)))
