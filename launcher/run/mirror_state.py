"""`.mirrored.json`: how far the run's mirror has got, so that `status` can say so without asking the store."""

from contextlib import suppress
from dataclasses import dataclass, replace

from ftlaunch.common.serialization import from_json, read_json, write_json
from ftlaunch.common.terminal import command_line
from ftlaunch.findings import Finding, warning
from ftlaunch.run.folder import RunFolder

FILE = ".mirrored.json"


@dataclass(frozen=True, kw_only=True)
class MirrorState:
    url: str
    is_complete: bool = False
    """The last launch has sent everything."""
    problem: str | None = None
    """Why the last round of sending failed."""
    undeleted: str | None = None
    """Why files that the run no longer needs are still there."""

    def save(self, run: RunFolder) -> None:
        with suppress(OSError):  # On a full disk, the earlier state stays, and it is not complete either.
            write_json(run.path / FILE, self)

    def warnings(self, run: RunFolder, is_running: bool) -> list[Finding]:
        findings = []
        if is_running and self.problem:
            message = f"the mirror {self.url} is falling behind, and the run goes on ({self.problem})"
            findings.append(warning("mirror", message))
        elif not is_running and not self.is_complete:
            reason = self.problem or "the launch ended before its last round"
            fix = f"the same command, or `{command_line('ftlaunch', 'resume', run.path)}`, sends the rest"
            message = f"the mirror {self.url} is behind: it did not get all of the run ({reason})"
            findings.append(warning("mirror", message, fix))
        if self.undeleted:
            message = f"old files cannot be deleted from the mirror {self.url}, and pile up there ({self.undeleted})"
            findings.append(warning("mirror", message, "allow deleting there; on S3, that is s3:DeleteObject"))
        return findings


def read_mirror_state(run: RunFolder) -> MirrorState | None:
    try:
        return from_json(MirrorState, read_json(run.path / FILE))
    except (OSError, ValueError):
        return None


def note_change(run: RunFolder, reason: str) -> None:
    """Records that a command has changed the run after its last launch, so that `status` shows the mirror as behind."""
    state = read_mirror_state(run)
    if state and state.is_complete:
        replace(state, is_complete=False, problem=reason).save(run)


def log_warning(run: RunFolder, finding: Finding) -> None:
    with suppress(OSError):  # The run's own disk may be the one that is full.
        run.log_event("warning", code=finding.code, message=finding.message, fix=finding.fix)
