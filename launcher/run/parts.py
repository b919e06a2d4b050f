"""Tells a run's own files from whatever else its user keeps in its folder."""

import re
from pathlib import Path

from ftlaunch.run import checkpoints
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored
from ftlaunch.run.integrity import token_checksums
from ftlaunch.run.result import RESULT_FILE, read_result

RECORDS = (
    "config.yaml",
    "run.json",
    "command.json",
    "plan.json",
    "events.jsonl",
    "code.json",
    "lr_cuts.json",
    "lr_search.json",
    "samples.json",
    "highlights.json",
    "report.html",
    "eval.json",
    "eval-answers.jsonl",
    "eval-rows.json",
    "trackers/tensorboard.json",
    "trackers/wandb.json",
    "trackers/mlflow.json",
    "trackers/trackio.json",
)
"""The files that stand alone. A mirror takes no others, so a new one must be listed here."""
RESULT_FOLDER = re.compile(r"model|model-step-\d+(-\d+)?")
OTHER_PARTS = ("data", "tokenizer", "base", "checkpoints", "episodes", "logs", "trackers", "job.sbatch")
MODEL_FILES = (
    "*.safetensors",
    "*.safetensors.index.json",
    "*config.json",
    "*.jinja",
    "*.py",
    "tokenizer*",
    "*token*.json",
    "chat_template.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "README.md",
    "identity.json",
    RESULT_FILE,
)


def is_part(name: str) -> bool:
    """Returns whether a file or folder of this name, at the top of a run folder, belongs to the run."""
    return name in RECORDS or name in OTHER_PARTS or bool(RESULT_FOLDER.fullmatch(name))


def records(run: RunFolder) -> list[Path]:
    """Lists the files that stand alone and are there."""
    named = [run.path / name for name in RECORDS]
    return [file for file in (*named, *run.episodes.glob("step-[0-9]*.json")) if file.is_file()]


def files_in_folders(run: RunFolder) -> list[Path]:
    """Lists the files that the run has written in its folders of tokens, weights and checkpoints."""
    files = _token_files(run)
    for folder in [run.base, *(each for each in run.path.iterdir() if RESULT_FOLDER.fullmatch(each.name))]:
        files += _model_files(folder)
    for step in checkpoints.saved_steps(run.checkpoints):
        files += checkpoints.own_files(checkpoints.folder_of(run.checkpoints, step))
    return [file for file in files if file.is_file()]


def _token_files(run: RunFolder) -> list[Path]:
    recorded = stored(run.path / "run.json").get("token_checksums")
    return [run.path / name for name in recorded or token_checksums(run)]


def _model_files(folder: Path) -> list[Path]:
    result = read_result(folder)
    if result and result.files:
        return [folder / name for name in (RESULT_FILE, *result.checksums, *result.files)]
    # Without a record, the names that transformers and peft give a model's files decide.
    return [file for pattern in MODEL_FILES for file in folder.rglob(pattern)]
