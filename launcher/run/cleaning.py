"""Finds and removes what a finished run holds only in order to be trained on."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.result import damage_of

OWN_NAME = re.compile(r"step-\d+|damaged-\d+(-\d+)?")
"""A user's copy, such as `step-000100-backup`, has the same files."""


def bytes_of(files: Iterable[Path]) -> int:
    total = 0
    for file in files:
        with suppress(OSError):  # A running run removes files at any time.
            total += 0 if file.is_dir() else file.lstat().st_size
    return total


def spare_files(run: RunFolder) -> list[Path]:
    """Lists the checkpoints' own files and the stored episodes. No result and no other run reads those."""
    folders = [folder for folder in run.checkpoints.glob("*") if OWN_NAME.fullmatch(folder.name)]
    saved = [file for folder in folders if folder.is_dir() for file in checkpoints.own_files(folder)]
    return saved + sorted(file for file in run.episodes.glob("*.json") if OWN_NAME.fullmatch(file.stem))


def why_needed(run: RunFolder) -> str | None:
    """Says why a run still needs its checkpoints. It reads the result in full, since they are what repairs it."""
    if run.is_command():
        ends = run.events("attempt", "end")
        return None if ends and ends[-1].get("status") == "finished" else "it has not finished"
    if not run.is_finished():
        return "it has not finished"
    damage = damage_of(run.model)
    return damage and f"its result is damaged ({damage}), and `ftlaunch resume` writes it again from a checkpoint"


def clean(run: RunFolder) -> None:
    """Removes the spare files. Hold the run's lock, and ask `why_needed` first."""
    for step in checkpoints.saved_steps(run.checkpoints):
        checkpoints.remove(run.checkpoints, step)
    for file in spare_files(run):
        file.unlink()
    for folder in (*run.checkpoints.glob("damaged-[0-9]*"), run.episodes):
        if folder.is_dir() and not any(each.is_file() for each in folder.rglob("*")):
            shutil.rmtree(folder)
