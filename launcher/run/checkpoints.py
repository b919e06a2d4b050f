"""Checkpoint folders that are whole or absent. The tensors inside are the business of `model/tensors.py`."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from ftlaunch.common.files import atomic_write, checksum, first_difference, free_name
from ftlaunch.common.serialization import read_json, write_json
from ftlaunch.common.system import flush_to_disk, rename

FORMAT = 2
MANIFEST = "manifest.json"
STATE = "state.json"
ROLLBACKS = ".rollbacks"
"""A line for each rollback, from which a mirror tells checkpoints that were withdrawn from ones that were lost."""
OWN_FILE = re.compile(r"manifest\.json|state\.json|rank-\d+\.safetensors")


def folder_of(checkpoints: Path, step: int) -> Path:
    return checkpoints / f"step-{step:06d}"


def staging_dir(checkpoints: Path, step: int) -> Path:
    return checkpoints / f".writing-{step:06d}"


def saved_steps(checkpoints: Path) -> list[int]:
    """Lists the steps that have a checkpoint, newest first and not verified."""
    names = (re.fullmatch(r"step-(\d+)", folder.name) for folder in checkpoints.glob("step-*"))
    return sorted((int(name[1]) for name in names if name), reverse=True)


def last_step(checkpoints: Path) -> int:
    return max(saved_steps(checkpoints), default=0)


def seal(path: Path) -> dict[str, str]:
    """Flushes a file that was staged, and returns its line of the manifest."""
    flush_to_disk(path)
    return {path.name: checksum(path)}


def hand_in(staging: Path, rank: int, sealed: dict[str, str]) -> None:
    """Tells the first rank that this one's share is on disk. A thread must not use the ranks' collectives."""
    write_json(staging / f"sealed-{rank}", sealed)


def collect(staging: Path, others: int) -> dict[str, str]:
    """Waits until the other ranks have handed in their shares, and returns their lines of the manifest."""
    while len(notes := list(staging.glob("sealed-*"))) < others:  # Listed, since NFS remembers a missing name.
        time.sleep(0.01)
    sealed = {name: value for note in notes for name, value in read_json(note).items()}
    for note in notes:
        note.unlink()
    return sealed


def commit(checkpoints: Path, step: int, state: dict[str, Any], sealed: dict[str, str]) -> None:
    staging = staging_dir(checkpoints, step)
    write_json(staging / STATE, state)
    write_json(staging / MANIFEST, {"format": FORMAT, "step": step, "xxh3_128": sealed | seal(staging / STATE)})
    flush_to_disk(staging)
    rename(staging, folder_of(checkpoints, step))
    flush_to_disk(checkpoints)


def verify_checkpoint(checkpoints: Path, step: int) -> str | None:
    """Says what is wrong with a checkpoint; None if it is whole."""
    folder = folder_of(checkpoints, step)
    try:
        manifest = read_json(folder / MANIFEST)
        if manifest["format"] > FORMAT or manifest["step"] != step or STATE not in manifest["xxh3_128"]:
            return f"{MANIFEST} is not that of this checkpoint"
        return first_difference(folder, manifest["xxh3_128"])
    except FileNotFoundError as problem:
        return f"{Path(problem.filename).name} is missing"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{MANIFEST} cannot be read"


def newest_whole(checkpoints: Path) -> int | None:
    """The newest step whose checkpoint verifies. It changes nothing."""
    return next((step for step in saved_steps(checkpoints) if not verify_checkpoint(checkpoints, step)), None)


def set_aside_damaged(checkpoints: Path) -> Iterator[tuple[int, str]]:
    """Leaves a verified checkpoint, or none, as the newest. Yields the steps that were damaged, and how."""
    remove_unfinished(checkpoints)
    for step in saved_steps(checkpoints):
        if not (damage := verify_checkpoint(checkpoints, step)):
            return
        set_aside(checkpoints, step)
        yield step, damage


def set_aside(checkpoints: Path, step: int) -> None:
    rename(folder_of(checkpoints, step), checkpoints / f"damaged-{step:06d}-{time.time_ns()}")


def remove_unfinished(checkpoints: Path) -> None:
    for leftover in (*checkpoints.glob(".writing-*"), *checkpoints.glob(".removing-*")):
        shutil.rmtree(leftover, ignore_errors=True)


def read_state(checkpoints: Path, step: int) -> dict[str, Any]:
    return dict(read_json(folder_of(checkpoints, step) / STATE))


def needed_steps(checkpoints: Path, keep: int) -> set[int]:
    """The newest `keep`, those that they name as the run's best, and one from before the loss left its range.

    A command that trains several times also needs the newest of each other training.
    """
    steps = saved_steps(checkpoints)
    needed: set[int | None] = set(steps[:keep])
    for step in steps[:keep]:
        try:
            state = read_state(checkpoints, step)
        except (OSError, ValueError):
            continue
        needed.add(state.get("best_step"))
        needed.update(state.get("other_trainings", ()))
        needed.add(next((each for each in steps if each <= (state.get("sound_step") or 0)), None))
    return {step for step in steps if step in needed}


def prune(checkpoints: Path, keep: int) -> None:
    for step in set(saved_steps(checkpoints)) - needed_steps(checkpoints, keep):
        remove(checkpoints, step)


def discard_after(checkpoints: Path, last: int) -> None:
    """Rolls the run back. The same steps may then be saved again, with other weights."""
    for step in saved_steps(checkpoints):
        if step > last:
            remove(checkpoints, step)
    record = checkpoints / ROLLBACKS
    atomic_write(record, f"{record.read_text() if record.exists() else ''}{last}\n")


def rollbacks_before(checkpoints: Path, step: int) -> int:
    """Counts the times that the run has gone back to before this step, for good."""
    record = checkpoints / ROLLBACKS
    return sum(int(line) < step for line in record.read_text().split()) if record.exists() else 0


def own_files(folder: Path) -> list[Path]:
    """Lists what was saved as the checkpoint in `folder`, without what its user has put there since."""
    names = {file.name for file in folder.iterdir() if OWN_FILE.fullmatch(file.name)}
    with suppress(OSError, ValueError, KeyError, TypeError):
        names.update(read_json(folder / MANIFEST)["xxh3_128"])
    return [file for file in sorted(folder.rglob("*")) if file.relative_to(folder).as_posix() in names]


def remove(checkpoints: Path, step: int) -> None:
    """Removes a checkpoint. Files that its user has put in it stay, in `kept-NNNNNN`."""
    folder = folder_of(checkpoints, step)
    visible = {file for file in folder.rglob("[!.]*") if file.is_file()}
    if visible.issubset(own_files(folder)):
        removing = rename(folder, checkpoints / f".removing-{step:06d}-{time.time_ns()}")
        shutil.rmtree(removing, ignore_errors=True)  # Windows keeps a file that is being read.
        return
    for file in own_files(rename(folder, free_name(checkpoints, f"kept-{step:06d}"))):
        with suppress(OSError):
            file.unlink()
