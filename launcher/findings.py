"""What checks return, and the exit statuses that follow from them."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

FINDINGS_VARIABLE = "FTLAUNCH_FINDINGS_FILE"
"""Where the command also writes a refusal, as JSON, for `ftlaunch.train`."""


class Exit(IntEnum):
    DONE = 0
    FAILED = 1
    REFUSED = 2
    NODE_LOST = 69
    """Only in a pod of a Kubernetes Job, which must tell this from a failure that a new pod would repeat."""
    STOPPED = 75


@dataclass(frozen=True)
class Finding:
    level: Literal["error", "warning", "note"]
    code: str
    message: str
    fix: str = ""


def error(code: str, message: str, fix: str) -> Finding:
    return Finding("error", code, message, fix)


def warning(code: str, message: str, fix: str = "") -> Finding:
    return Finding("warning", code, message, fix)


def note(code: str, message: str, fix: str = "") -> Finding:
    return Finding("note", code, message, fix)


def has_errors(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "error" for finding in findings)


class Refusal(Exception):
    """Raised by a check that cannot go on. The command line prints the findings and exits with status 2."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__("; ".join(finding.message for finding in findings if finding.level == "error"))
        self.findings = list(findings)


def refuse(code: str, message: str, fix: str) -> Refusal:
    return Refusal(error(code, message, fix))


def did_you_mean(name: str, known: Iterable[str], otherwise: str, form: str = "{}") -> str:
    """A fix that offers the nearest known name, written as `form`."""
    meant = nearest(name, known)
    return f"did you mean {form.replace('{}', meant)}?" if meant else otherwise


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that a mistyped one most likely meant."""
    by_lowercase = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0.6)
    return by_lowercase[matches[0]] if matches else None
