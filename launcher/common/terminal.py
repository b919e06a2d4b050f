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

from ftlaunch.common.secrets import redacted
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
    say(Text.assemble((f"{label:<9} ", "bold"), printable(redacted(text))))


def say_waiting(text: str) -> None:
    """For a wait that prints nothing else. Only someone at a terminal is told."""
    if err.is_terminal:
        say(Text(f"{text} ...", style="dim"), console=err)


def one_line(value: object, width: int) -> str:
    line = " ".join(str(value).split())
    return line if len(line) <= width else line[: width - 3] + "..."


def reason_of(problem: BaseException) -> str:
    return one_line(redacted(f"{type(problem).__name__}: {problem}"), 300)


def _without_secrets(finding: Finding) -> Finding:
    return dataclasses.replace(finding, message=redacted(finding.message), fix=redacted(finding.fix))


def print_findings(findings: Iterable[Finding]) -> None:
    order = list(LEVEL_STYLES)
    for finding in sorted(map(_without_secrets, findings), key=lambda each: -order.index(each.level)):
        line = Text.assemble((f"{finding.level}: ", LEVEL_STYLES[finding.level]), printable(finding.message))
        if finding.fix:
            line.append_text(Text.assemble(("\n  fix: ", "bold"), printable(finding.fix)))
        say(line, console=err)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = [list(header), *([printable(redacted(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for number, row in enumerate(table):
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        say(Text(line, style="" if number else "bold"))


def findings_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {"ok": not has_errors(findings), "findings": [dataclasses.asdict(_without_secrets(f)) for f in findings]}


def print_json(value: Any) -> None:
    sys.stdout.write(json.dumps(value, indent=2) + "\n")
    sys.stdout.flush()


def shell_word(word: str) -> str:
    """Quotes a word for bash. Control characters are spelled out, so that it is safe to show and means the same."""
    pieces = re.split(r"([\x01-\x08\x0b-\x1f\x7f-\x9f]+)", word)
    spelled = ("$'" + "".join(f"\\x{byte:02x}" for byte in piece.encode()) + "'" for piece in pieces[1::2])
    return "".join(shlex.quote(text) + next(spelled, "") for text in pieces[::2])


def command_line(*words: object) -> str:
    """A command that can be pasted into this system's shell."""
    parts = [str(word) for word in words]
    return subprocess.list2cmdline(parts) if os.name == "nt" else " ".join(map(shell_word, parts))


def install_extra(name: str) -> str:
    """The command for it. Only this interpreter's pip has ftlaunch; another would look for that name on PyPI."""
    return command_line(sys.executable, "-m", "pip", "install", f"ftlaunch[{name}]")


def disk_size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s" if minutes else f"{rest}s"
