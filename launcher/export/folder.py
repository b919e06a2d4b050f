"""Puts an export into its folder. An earlier model there is replaced, and all other files stay."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from ftlaunch.common.files import atomic_directory, checksum, checksums, naming_errors
from ftlaunch.common.serialization import write_json
from ftlaunch.common.system import flush_to_disk, rename
from ftlaunch.findings import Finding, refuse, warning
from ftlaunch.model.source import ADAPTER_CONFIG
from ftlaunch.run.result import RESULT_FILE, read_result

STAGING = ".exported"
WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
"""transformers' names for one model's weights, whole or in shards. Old ones would be loaded in place of the new."""
MODEL_ENDINGS = (".safetensors", ".gguf", ".bin", ".jinja")
NEW_FOLDER = "choose a new folder"


def check_folder(folder: Path, overwrite: bool) -> None:
    """Refuses, before any weights load, a folder in which an export would cost the user something."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise refuse("export", f"{folder} is a file", NEW_FOLDER)
    if (folder / ADAPTER_CONFIG).exists():
        raise refuse("export", f"{folder} holds an adapter, which would be loaded in place of the export", NEW_FOLDER)
    _check_names(folder, ["config.json", "README.md"])
    has_files = any(not path.name.endswith(STAGING) for path in folder.iterdir())
    if has_files and not overwrite:
        if _holds_model(folder):
            fix = f"{NEW_FOLDER}, or add --overwrite, which replaces that model and its card and keeps other files"
            raise refuse("export", f"{folder} already holds a model", fix)
        raise refuse("export", f"{folder} is not empty", f"{NEW_FOLDER}, or add --overwrite to write beside its files")


def _holds_model(folder: Path) -> bool:
    return bool(read_result(folder)) or any(WEIGHTS.fullmatch(path.name) for path in folder.iterdir())


def _check_names(folder: Path, names: list[str]) -> None:
    """In a folder without a model, a `config.json` or `README.md` is some other program's."""
    taken = [name for name in names if (folder / name).exists()]
    if taken and not _holds_model(folder):
        message = f"{folder} is not an earlier export, and an export would replace its {', '.join(taken)}"
        raise refuse("export", message, NEW_FOLDER)


@contextmanager
def staged_export(folder: Path) -> Iterator[Path]:
    """Yields an empty folder for the export. `folder` changes only once the block has filled it."""
    is_new = not folder.exists()
    finished = folder if is_new else folder / STAGING
    try:
        with naming_errors(folder), atomic_directory(finished) as staging:
            yield staging
            _record_files(staging)
            if is_new:
                check_folder(folder, overwrite=False)  # The work may have taken an hour.
        if not is_new:
            _move_in(finished, folder)
    except SafetensorError as problem:  # It stands for any failed write, also on a full disk.
        raise refuse(
            "export", f"{folder} cannot be written: {problem}", "free some space, or export elsewhere"
        ) from None
    finally:
        shutil.rmtree(folder / STAGING, ignore_errors=True)


def _record_files(staging: Path) -> None:
    result = read_result(staging)
    assert result
    others = checksums(staging, "**/*", without=[RESULT_FILE, *result.checksums])
    write_json(staging / RESULT_FILE, replace(result, files=others))


def _move_in(finished: Path, folder: Path) -> None:
    """The old weights go first and the new come last, so that a crash leaves no mixture that loads."""
    names = [file.relative_to(finished).as_posix() for file in finished.rglob("*") if file.is_file()]
    _check_names(folder, names)
    for file in _earlier_files(folder):
        file.unlink()
        if file.parent != folder:
            with suppress(OSError):  # It goes with its last file.
                file.parent.rmdir()
    for name in sorted(names, key=lambda name: (bool(WEIGHTS.fullmatch(name)), name != RESULT_FILE)):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        rename(finished / name, folder / name)
    flush_to_disk(folder)


def _earlier_files(folder: Path) -> list[Path]:
    """Lists the earlier model's weights, and what its export wrote beside them that nobody has edited."""
    earlier = read_result(folder)
    written = earlier.files if earlier else {}
    files = []
    for file in filter(Path.is_file, folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if WEIGHTS.fullmatch(name) or (name in written and checksum(file) == written[name]):
            files.append(file)
    return files


def leftover_warnings(folder: Path) -> list[Finding]:
    """Names the files beside an export that look like part of it, and are not."""
    result = read_result(folder)
    assert result
    own = {*result.checksums, *result.files}
    others = sorted(path.name for path in folder.iterdir() if path.suffix in MODEL_ENDINGS and path.name not in own)
    if not others:
        return []
    message = f"{folder} still holds {', '.join(others)}, which this export did not write"
    return [warning("export", message, "remove what belongs to the earlier model")]
