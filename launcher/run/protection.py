"""Keeps a command's output out of every run, and off the data and the model that a run was made from."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ftlaunch.config.schema import Config, SourceConfig
from ftlaunch.data.readers.sources import training_settings, would_read
from ftlaunch.findings import Refusal, refuse
from ftlaunch.run.folder import RUNS, RunFolder
from ftlaunch.run.parts import is_part

FIX = "choose another name; --overwrite does not reach a run or what it was made from"


def check_outside_runs(output: Path, used: Sequence[RunFolder] = ()) -> None:
    """Refuses a file or folder that belongs to any run, or that one of `used` or of their neighbours was made from."""
    if re.match(r"[a-z][a-z0-9+]+:[/\\]", str(output)):  # A path has lost one slash of its `://`.
        raise refuse("usage", "the output is a URL, and only files are written", "name a file, and upload that")
    target = output.resolve()
    for path in (target, *target.parents):
        if path == target and _is_run(path):
            raise refuse("output_in_run", f"{output} is a run's folder", FIX)
        if is_part(path.name) and _is_run(path.parent):
            raise refuse("output_in_run", f"{output} is part of the run in {path.parent}", FIX)
    for run in _with_neighbours(used):
        if _is_input_of(run, target):
            raise refuse("output_in_run", f"{output} belongs to the data or the base model of {run.path}", FIX)


def is_data_of(config: Config, file: Path) -> bool:
    """Returns whether training reads this file, or would once it is written."""
    if any(would_read(settings, file) for settings in training_settings(config)):
        return True
    held_out = [SourceConfig(path=config.data.eval_path), *config.data.eval_sources]
    return any(would_read(settings, file, held_out=True) for settings in held_out)


def _is_run(folder: Path) -> bool:
    run = RunFolder(folder)
    return run.has_lost_its_record() or (run.has_record() and run.config_file.exists())


def _with_neighbours(runs: Sequence[RunFolder]) -> Iterator[RunFolder]:
    yield from runs
    for folder in dict.fromkeys([RUNS, *(run.path.resolve().parent for run in runs)]):
        with suppress(OSError):
            yield from (RunFolder(record.parent) for record in sorted(folder.glob("*/run.json")))


def _is_input_of(run: RunFolder, target: Path) -> bool:
    try:
        model = run.record().model
        if is_data_of(run.settings(), target):
            return True
    except (Refusal, OSError):  # A neighbour that is damaged, or another user's, must not stop this command.
        return False
    folders = [Path(folder).resolve() for folder in (model.folder, model.adapter) if folder]
    is_model_file = target.parent in folders and target.suffix == ".json" and target.exists()
    return target in folders or is_model_file
