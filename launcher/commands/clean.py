"""Frees the disk that finished runs no longer need: their checkpoints and stored episodes. Results always stay."""

from pathlib import Path
from typing import Any

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import disk_size, print_json, say, say_labelled
from ftlaunch.findings import Exit, Refusal
from ftlaunch.report.status import find_runs
from ftlaunch.run import cleaning
from ftlaunch.run.folder import RunFolder


def main(argv: list[str]) -> int:
    parser = Parser("clean", __doc__, json=True)
    parser.add_argument("runs", metavar="RUN", nargs="+", help="a run folder, or a folder of runs")
    parser.add_argument("--dry-run", action="store_true", help="only say what would be freed")
    arguments = parser.parse(argv)
    runs = {run.path.resolve(): run for name in arguments.runs for run in _runs_in(Path(name).expanduser())}
    results = [_clean(run, arguments.dry_run) for run in runs.values()]
    if arguments.json:
        print_json(results)
        return Exit.DONE
    verb = "would free" if arguments.dry_run else "freed"
    for each in results:
        if each["kept_because"]:
            say_labelled("kept", f"{each['run']}: {each['kept_because']}")
        else:
            say_labelled(verb, f"{disk_size(each['bytes'])} in {each['run']}")
    if any(each["bytes"] for each in results):
        say("Without its checkpoints, a run that is made longer begins again at its first step.")
    return Exit.DONE


def _runs_in(path: Path) -> list[RunFolder]:
    members = [] if RunFolder(path).has_record() else find_runs(path)
    return [run for run in members if run.has_record()] or [RunFolder.open(path, or_command=True)]


def _clean(run: RunFolder, is_dry: bool) -> dict[str, Any]:
    freed = 0
    try:
        with run.locked():
            reason = cleaning.why_needed(run)
            if not reason:
                freed = cleaning.bytes_of(cleaning.spare_files(run))
            if not (reason or is_dry):
                cleaning.clean(run)
    except Refusal as refusal:
        reason = str(refusal)
    return {"run": str(run.path), "bytes": freed, "kept_because": reason}
