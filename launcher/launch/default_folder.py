"""Chooses the run folder where `run.dir` is unset, so that the same command continues a run that is unfinished.

A folder that was made here holds an empty file that is named after a hash of the command.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeVar

import xxhash

from ftlaunch.cluster.group import Group
from ftlaunch.cluster.placement import Placement
from ftlaunch.common.files import digest_of
from ftlaunch.common.secrets import anonymous_words
from ftlaunch.common.serialization import to_json
from ftlaunch.common.terminal import say_labelled
from ftlaunch.config.paths import with_absolute_paths
from ftlaunch.config.schema import Config, KubernetesConfig, SlurmConfig
from ftlaunch.config.storing import comparable
from ftlaunch.findings import Refusal
from ftlaunch.integrations.mirror.location import folder_name
from ftlaunch.run.command import COMMAND_RECIPE
from ftlaunch.run.folder import RUNS, RunFolder

T = TypeVar("T")
MARK = ".launch-"


@dataclass(frozen=True)
class _Choice:
    path: Path
    absolute: Path
    """For the other nodes, whose working directories may differ."""
    is_continued: bool = False


def in_run_folder(
    config: Config,
    start: Callable[[RunFolder], T],
    *,
    command: Sequence[str] = (),
    group: Group | None = None,
    is_quiet: bool = False,
) -> T:
    """Calls `start` with the folder of this launch, which is a recipe's, or else that of the user's `command`.

    If an unfinished run turns out to have had other data or another model, `start` is called again with a new folder.
    """
    group = group or Group(Placement())
    if config.run.dir:
        return start(RunFolder(Path(config.run.dir).expanduser()))
    folders = _Folders(config, command, group.placement)
    speaks = group.is_leader and not is_quiet
    choice = group.run_on_leader(_Choice, folders.choose)
    if choice.is_continued and speaks:
        say_labelled("continuing", f"{choice.path}, which this command left unfinished; for a new run, set run.dir")
    try:
        return start(RunFolder(choice.path if group.is_leader else choice.absolute))
    except Refusal as refusal:
        if not choice.is_continued or all(finding.code != "run_changed" for finding in refusal.findings):
            raise
        if speaks:
            say_labelled("note", f"a new run begins, because {refusal}")
    finally:
        if group.is_leader:
            remove_if_unused(choice.path)
    choice = group.run_on_leader(_Choice, folders.make)
    return start(RunFolder(choice.path if group.is_leader else choice.absolute))


def remove_if_unused(folder: Path) -> None:
    """Removes a folder in which no launch has left anything, and `runs/` if that leaves it empty."""
    with suppress(OSError):
        files = list(folder.iterdir())
        if all(file.name.startswith(MARK) for file in files):
            for file in files:
                file.unlink()
            folder.rmdir()
            if folder.parent == RUNS:
                RUNS.rmdir()


class _Folders:
    """The folders under `runs/` that belong to one command."""

    def __init__(self, config: Config, command: Sequence[str], placement: Placement) -> None:
        self._config = replace(config, recipe=COMMAND_RECIPE) if command else config
        self._placement = placement
        settings = comparable(with_absolute_paths(replace(config, slurm=SlurmConfig(), kubernetes=KubernetesConfig())))
        self._mark = MARK + digest_of([asdict(settings), anonymous_words(command)])
        self._job_mark = f"{self._mark}-{placement.job}"

    def choose(self) -> _Choice:
        """Finds the folder of this SLURM job or of the command's last run, if that is unfinished; or makes one."""
        if self._config.checkpoint.mirror:
            return self._take(RUNS / folder_name(self._config))
        if self._placement.job and (requeued := _newest(self._job_mark)):
            return self._take(requeued.path)
        last = _newest(self._mark)
        if not last or not last.has_record() or last.is_in_use():
            return self.make()
        if self._placement.is_restart:  # The run may have finished just before another rank's death.
            return self._take(last.path)
        marks = last.events("attempt", "end")
        if marks and marks[-1].get("status") == "finished":
            return self.make()
        return replace(self._take(last.path), is_continued=True)

    def make(self) -> _Choice:
        """Makes a new folder, which is named after the SLURM job or else after the time."""
        if self._placement.job:  # One job may run several commands.
            settings = xxhash.xxh32_hexdigest(to_json(self._config).encode())[:4]
            stem = f"{self._config.recipe}-{self._placement.job}-{settings}"
        else:
            stem = f"{self._config.recipe}-{time.strftime('%Y%m%d-%H%M%S')}"
        for number in count(1):
            path = RUNS / (f"{stem}-{number}" if number > 1 else stem)
            is_requeued = self._placement.job and path.exists() and not any(path.glob(f"{MARK}*"))
            with suppress(FileExistsError):
                path.mkdir(parents=True, exist_ok=bool(is_requeued))
                return self._take(path)
        raise AssertionError

    def _take(self, path: Path) -> _Choice:
        if not self._config.checkpoint.mirror:
            (path / self._mark).touch()
            if self._placement.job:
                (path / self._job_mark).touch()
        return _Choice(path, path.absolute())


def _newest(mark: str) -> RunFolder | None:
    marks = sorted(RUNS.glob(f"*/{mark}"), key=lambda file: file.stat().st_mtime_ns)
    return RunFolder(marks[-1].parent) if marks else None
