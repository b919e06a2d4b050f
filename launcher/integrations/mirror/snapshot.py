"""One moment of a run's own files, held still by hard links while it is sent."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from ftlaunch.common.serialization import read_json
from ftlaunch.integrations.mirror.store import PIECE_BYTES, Content, Files, content_of
from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.parts import files_in_folders, records

PINS = ".mirroring"
EVENTS = "events.jsonl"
ROLLBACKS = f"checkpoints/{checkpoints.ROLLBACKS}"
Stamp = tuple[int, int, int]


def folder_of(name: str) -> str | None:
    """The folder that a file is of use only with; None for a record, which stands alone."""
    first, *rest = name.split("/")
    if first == "checkpoints":
        return f"{first}/{rest[0]}" if rest[1:] else None
    return first if rest and first not in ("trackers", "episodes") else None


def is_checkpoint(folder: str | None) -> bool:
    return bool(re.fullmatch(r"checkpoints/step-\d+", folder or ""))


def step_of(checkpoint: str | None) -> int:
    return int(checkpoint.rpartition("-")[2]) if checkpoint else 0


def checkpoint_folder(step: int) -> str:
    return checkpoints.folder_of(Path("checkpoints"), step).as_posix()


def leads_on_from(run: RunFolder, files: Files) -> bool:
    """Whether the run's history begins with the mirror's, as that of no other run does."""
    if not (history := files.get(EVENTS)):
        return True
    return run.events_file.exists() and content_of(run.events_file, history.size) == history


def _stamp(path: Path) -> Stamp:
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass
class Snapshot:
    run: RunFolder
    files: Files = field(default_factory=dict)
    sources: dict[str, Path] = field(default_factory=dict)
    needed: set[str] = field(default_factory=set)
    """The checkpoints without which the run could not go on from this moment."""
    _known: dict[tuple[str, Stamp], Content] = field(default_factory=dict)

    def take(self) -> None:
        while not self._pin_all():
            pass
        self.files = {name: self._content(name, source) for name, source in self.sources.items()}

    def drop(self, names: set[str]) -> None:
        """Lets go of files, so that pruning them frees their space."""
        for name in names:
            with suppress(OSError):
                (self.run.path / PINS / name).unlink()

    def _pin_all(self) -> bool:
        """Says whether the folders stayed as they were while the records were taken."""
        run = self.run
        shutil.rmtree(run.path / PINS, ignore_errors=True)
        try:
            before = self._folder_files()
            paths = [*before, *records(run)]
            self.sources = {path.relative_to(run.path).as_posix(): self._pin(path) for path in paths}
            self.needed = set(map(checkpoint_folder, checkpoints.needed_steps(run.checkpoints, keep=1)))
            return before == self._folder_files()
        except FileNotFoundError:  # A checkpoint was pruned meanwhile.
            if not run.has_record():
                raise
            return False

    def _folder_files(self) -> dict[Path, Stamp]:
        paths = [self.run.path / ROLLBACKS, *files_in_folders(self.run)]
        return {path: _stamp(path) for path in paths if path.is_file()}

    def _pin(self, path: Path) -> Path:
        pin = self.run.path / PINS / path.relative_to(self.run.path)
        pin.parent.mkdir(parents=True, exist_ok=True)
        if path == self.run.events_file:  # It grows in place, so it is copied, up to its last whole line.
            shutil.copyfile(path, pin)
            with pin.open("r+b") as file:
                start = file.seek(max(0, pin.stat().st_size - PIECE_BYTES))
                file.truncate(start + file.read().rfind(b"\n") + 1)
            return pin
        try:
            os.link(path, pin)
        except OSError:  # Without hard links, a large file that goes in mid-upload costs that round.
            return path if path.stat().st_size > PIECE_BYTES else Path(shutil.copy2(path, pin))
        return pin

    def _content(self, name: str, source: Path) -> Content:
        folder = folder_of(name)
        if not folder:
            return content_of(source)
        if manifest := self.sources.get(f"{folder}/{checkpoints.MANIFEST}"):
            with suppress(ValueError, KeyError, TypeError):  # Its word counts, so damage here never reaches the mirror.
                return Content(source.stat().st_size, read_json(manifest)["xxh3_128"][name.removeprefix(f"{folder}/")])
        if (key := (name, _stamp(source))) not in self._known:
            self._known[key] = content_of(source)
        return self._known[key]
