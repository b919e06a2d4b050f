"""Names the cause of failure in any training log, from ftlaunch or not."""

import sys
from contextlib import nullcontext
from pathlib import Path

from ftlaunch.commands.options import Parser
from ftlaunch.common.terminal import command_line, print_json, say, say_labelled
from ftlaunch.failures.causes import CAUSES
from ftlaunch.failures.diagnosis import Diagnosis, diagnose_log
from ftlaunch.failures.log_files import read_log
from ftlaunch.findings import Exit, refuse


def main(argv: list[str]) -> int:
    parser = Parser("diagnose", __doc__, json=True)
    parser.add_argument("log", metavar="LOG", help="a text or gzip file; - is standard input")
    arguments = parser.parse(argv)
    found = _diagnose(arguments.log)
    answer: dict[str, str | None] = dict.fromkeys(("cause", "action", "evidence", "fix"))
    if found:
        cause = CAUSES[found.cause]
        answer.update(cause=found.cause, action=cause.action, evidence=found.evidence, fix=found.fix or cause.fix)
    if arguments.json:
        print_json(answer)
    elif found:
        for label, text in (answer | {"cause": f"{found.cause}: {CAUSES[found.cause].meaning}"}).items():
            say_labelled(label, text or "")
    else:
        say("This log shows no failure. If the job died, its cause may be in `dmesg` or the scheduler's own log.")
    return Exit.DONE


def _diagnose(name: str) -> Diagnosis | None:
    path = Path(name).expanduser()
    if name != "-" and path.is_dir():
        is_run = (path / "run.json").exists()
        fix = f"see `{command_line('ftlaunch', 'status', path)}`, or name a file in its logs/" if is_run else ""
        raise refuse("usage", f"{name} is a folder, not a log", fix or "name a file in it")
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else path.open("rb") as stream:
            return diagnose_log(read_log(stream))
    except OSError as problem:
        message = f"cannot read {name}: {problem.strerror or problem}"
        raise refuse("access", message, "name a log file, or pipe one to `ftlaunch diagnose -`") from None
