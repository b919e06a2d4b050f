"""The `ftlaunch` command: picks the subcommand, and is the one place where a refusal becomes an exit status."""

import importlib
import io
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from ftlaunch.commands import COMMANDS, CONFIG_ENDINGS
from ftlaunch.common.secrets import remember_secrets
from ftlaunch.common.serialization import write_json
from ftlaunch.common.system import WITHOUT_TRITON
from ftlaunch.common.terminal import findings_json, print_findings, print_json
from ftlaunch.findings import FINDINGS_VARIABLE, Exit, Refusal, did_you_mean, refuse
from ftlaunch.hardware.builds import require_recent_torch

INTERRUPTED = 130
WITHOUT_TORCH = ("status", "report", "diagnose", "completion", "import", "clean")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    remember_secrets(words)
    os.environ.update(WITHOUT_TRITON | dict(os.environ))
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        return _dispatch(words)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return Exit.DONE
    except KeyboardInterrupt:
        return INTERRUPTED
    except (Refusal, OSError) as problem:
        from ftlaunch.failures.diagnosis import refusal_from
        from ftlaunch.run.folder import RUN_MOVED

        findings = refusal_from(problem).findings
        if file := os.environ.get(FINDINGS_VARIABLE):
            write_json(Path(file), findings_json(findings)["findings"])
        if "--json" in takewhile(lambda word: word != "--", words):  # What follows is the user's own command.
            print_json(findings_json(findings))
        else:
            print_findings(findings)
        return Exit.FAILED if any(finding.code == RUN_MOVED for finding in findings) else Exit.REFUSED


def _dispatch(words: list[str]) -> int:
    command = "train"
    if words and words[0] in COMMANDS:
        command = words.pop(0)
    elif words and not ("=" in words[0] or words[0].startswith(("-", "~")) or words[0].endswith(CONFIG_ENDINGS)):
        if words[1:2] and words[1].startswith("="):
            raise refuse("usage", f"there is a space after {words[0]}", "write KEY=VALUE with no spaces around the =")
        if "." in words[0]:
            raise refuse("usage", f"{words[0]} is not of the form KEY=VALUE", f"for a file, write data.path={words[0]}")
        fix = did_you_mean(words[0], COMMANDS, "settings are KEY=VALUE; see `ftlaunch --help`", "`ftlaunch {}`")
        raise refuse("usage", f"there is no command {words[0]!r}", fix)
    if command not in WITHOUT_TORCH and not {"--help", "-h", "--version"}.intersection(words):
        require_recent_torch()
    module = "importing" if command == "import" else command
    return int(importlib.import_module(f"ftlaunch.commands.{module}").main(words))
