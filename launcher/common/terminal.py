"""Printing. Results go to standard output, findings to standard error, and users' text is never markup."""

import dataclasses
import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console
from rich.text import Text

from ftlaunch.findings import Finding, has_errors


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """A closed terminal must not end a run: rich would exit here."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


out = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
err = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)

LEVEL_STYLES = {"error": "bold red", "warning": "bold yellow", "note": "bold cyan"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Shows control characters as escapes, so that a row or an answer cannot drive the terminal."""
    return CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def say(text: str | Text = "", *, console: Console = out, end: str = "\n") -> None:
    try:
        console.print(text if isinstance(text, Text) else printable(text), end=end)
    except OSError:  # The terminal has hung up, or the disk under a redirection is full.
        console.on_broken_pipe()


def say_labelled(label: str, text: str) -> None:
    say(Text.assemble((f"{label:<9} ", "bold"), printable(text)))


def print_findings(findings: Iterable[Finding]) -> None:
    order = list(LEVEL_STYLES)
    for finding in sorted(findings, key=lambda each: -order.index(each.level)):
        line = Text.assemble((f"{finding.level}: ", LEVEL_STYLES[finding.level]), printable(finding.message))
        if finding.fix:
            line.append_text(Text.assemble(("\n  fix: ", "bold"), printable(finding.fix)))
        say(line, console=err)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        say(Text(line, style="" if number else "bold"))


def findings_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {"ok": not has_errors(findings), "findings": [dataclasses.asdict(finding) for finding in findings]}


def print_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2) + "\n")
    sys.stdout.flush()


def command_line(*words: object) -> str:
    """A command that can be pasted into this system's shell."""
    parts = [str(word) for word in words]
    return subprocess.list2cmdline(parts) if os.name == "nt" else shlex.join(parts)


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
