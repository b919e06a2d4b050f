"""The trainings of one command: which of them a trainer is, and which checkpoint each goes on from.

The run counts the steps of all its trainings together, so that it has one history and one series of checkpoints.
"""

import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from ftlaunch.common.system import rename
from ftlaunch.run import checkpoints
from ftlaunch.run.command import TrainingRecord
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.migrations.commands import upgrade_saved

PASSING_NAME = re.compile(r"\d(?:[-_:.T ]?\d){5,}|\btmp\w{8}\b")
"""A time, or a temporary folder's name."""


class TrainingChanged(Exception):
    """The trainer is not the one whose checkpoints the run holds."""


@dataclass(frozen=True, kw_only=True)
class Saved:
    """What a checkpoint's `state.json` says."""

    step: int
    """Of the run."""
    training: int
    own_step: int
    is_finished: bool


class Trainings:
    """Serves one attempt. Trainings are numbered from 1."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._claimed: set[int] = set()
        self.saved: dict[int, Saved] = {}
        """The newest checkpoint of each."""
        self.steps: dict[int, int] = {}
        """How far each has got, by its own count."""

    @property
    def step(self) -> int:
        return sum(self.steps.values())

    @property
    def saved_step(self) -> int:
        return sum(each.own_step for each in self.saved.values())

    @property
    def steps_reached(self) -> dict[int, int]:
        """How far each training that this attempt has come to has got."""
        return {number: self.steps.get(number, 0) for number in self._claimed}

    def find_checkpoints(self) -> Iterator[tuple[int, str]]:
        """Finds each training's newest whole checkpoint. Sets damaged ones aside, and yields their steps and damage."""
        root = self._run.checkpoints
        checkpoints.remove_unfinished(root)
        for step in checkpoints.saved_steps(root):
            saved = _read(root, step)
            if saved and saved.training in self.saved:
                continue
            damage = checkpoints.verify_checkpoint(root, step)
            if saved and not damage:
                self.saved[saved.training] = saved
                self.steps[saved.training] = saved.own_step
            else:
                checkpoints.set_aside(root, step)
                yield step, damage or f"{checkpoints.STATE} cannot be read"

    def admit(self, new: TrainingRecord, *, is_restart: bool) -> int:
        """Returns the number of a trainer that is about to train, or raises `TrainingChanged`.

        It is known by what it learns, not by its turn, since a script may pass over what it has already done.
        `is_restart` says that nobody can have changed the command since its last attempt.
        """
        known = dict(enumerate(self._run.command_record().trainings, 1))
        free = {number: each for number, each in known.items() if number not in self._claimed}
        alike = [number for number, each in free.items() if not differences(each.identity, new.identity)]
        alike.sort(key=lambda number: free[number].output_dir != new.output_dir)
        # Two trainings may differ in something that cannot be seen, so a result is given only to its own folder.
        number = next((each for each in alike if not self.is_finished(each) or _share_folder(free[each], new)), None)
        if number:
            self.update(number, identity=free[number].identity | new.identity, output_dir=new.output_dir)
        else:
            for each in sorted(free.keys() & self.saved.keys() - set(alike)):
                is_awaited = not (self.is_finished(each) or self._claimed or alike or is_restart)
                if is_awaited or _share_folder(free[each], new):
                    raise TrainingChanged(differences(free[each].identity, new.identity))
            number = min(free.keys() - self.saved.keys(), default=len(known) + 1)
            self._store(known | {number: new})
        self._claimed.add(number)
        return number

    def begin(self, number: int, step: int, total_steps: int | None) -> None:
        """Notes a training's length, or raises `TrainingChanged` if its checkpoint was made for a longer one."""
        before = self.record(number).total_steps
        if number in self.saved and before and total_steps:
            is_allowed = total_steps == before or (total_steps > before and not self.is_finished(number))
            if not is_allowed:
                raise TrainingChanged(f"it had {before:,} steps, and now has {total_steps:,}")
        self.steps[number] = step
        self.update(number, total_steps=total_steps)

    def record(self, number: int) -> TrainingRecord:
        return self._run.command_record().trainings[number - 1]

    def update(self, number: int, **changes: object) -> None:
        known = dict(enumerate(self._run.command_record().trainings, 1))
        self._store(known | {number: replace(known[number], **changes)})  # type: ignore[arg-type]

    def seal(self, number: int, own_step: int, written: Path, *, is_finished: bool) -> int:
        """Makes a checkpoint of the folder that a trainer has written, and returns its step in the run."""
        root = self._run.checkpoints
        others = [each for each in self.saved.values() if each.training != number]
        step = max(own_step + sum(each.own_step for each in others), checkpoints.last_step(root) + 1)
        saved = Saved(step=step, training=number, own_step=own_step, is_finished=is_finished)
        staging = rename(written, checkpoints.staging_dir(root, step))
        files = [file for file in staging.rglob("*") if file.is_file()]
        sealed = {file.relative_to(staging).as_posix(): checkpoints.seal(file)[file.name] for file in files}
        checkpoints.commit(root, step, asdict(saved) | {"other_trainings": [each.step for each in others]}, sealed)
        self.saved[number] = saved
        return step

    def is_finished(self, number: int) -> bool:
        return number in self.saved and self.saved[number].is_finished

    def _store(self, known: dict[int, TrainingRecord]) -> None:
        total = sum(each.total_steps or 0 for each in known.values())
        record = replace(self._run.command_record(), trainings=list(known.values()), total_steps=total or None)
        self._run.write_command_record(record)


class Reach:
    """The highest steps that a launch has got to, which tell progress from work that is only done again."""

    def __init__(self) -> None:
        self._by_training: dict[int, int] = {}
        self._in_one_attempt = 0

    def add(self, steps: dict[int, int]) -> bool:
        """Takes the steps of an attempt's trainings, and returns whether it got further than any before it.

        A new training alone is no progress, since it may be an old one that was not recognized.
        """
        is_further = any(step > self._by_training.get(number, step) for number, step in steps.items())
        is_further |= sum(steps.values()) > self._in_one_attempt
        self._in_one_attempt = max(self._in_one_attempt, sum(steps.values()))
        self._by_training |= {number: max(step, self._by_training.get(number, 0)) for number, step in steps.items()}
        return is_further


def differences(before: dict[str, str], now: dict[str, str]) -> str:
    """Words what differs in the entries that two identities share. An entry's part after a slash is not shown."""
    sentences = []
    for key in before:
        if now.get(key, before[key]) != before[key]:
            name = key.partition("/")[0]
            is_digest = name in ("the data", "the held-out data", "the model")
            sentences.append(f"{name} has changed" if is_digest else f"{name} was {before[key]}, is now {now[key]}")
    return "; ".join(list(dict.fromkeys(sentences))[:5])


def _share_folder(training: TrainingRecord, other: TrainingRecord) -> bool:
    """A folder that gets a new name at each start counts as the same."""
    return PASSING_NAME.sub("", training.output_dir) == PASSING_NAME.sub("", other.output_dir)


def _read(root: Path, step: int) -> Saved | None:
    try:
        state = upgrade_saved(checkpoints.read_state(root, step), step)
        return Saved(
            step=step,
            training=int(state["training"]),
            own_step=int(state["own_step"]),
            is_finished=bool(state["is_finished"]),
        )
    except (OSError, ValueError, TypeError):
        return None
