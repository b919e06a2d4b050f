"""Holds a run's tokens and starting weights to what its record says of them, wherever they are used."""

from contextlib import suppress
from pathlib import Path

from ftlaunch.common.files import checksums, first_difference
from ftlaunch.common.serialization import from_json
from ftlaunch.common.terminal import command_line
from ftlaunch.data.checked_files import DAMAGE_MARK, SUMS
from ftlaunch.data.store import read_manifest
from ftlaunch.findings import Refusal, refuse
from ftlaunch.model.identity import Identity, find_same, is_same
from ftlaunch.model.source import ModelFiles
from ftlaunch.run.folder import RunFolder
from ftlaunch.run.history import stored

BASE_IDENTITY = "identity.json"
CHECKED_WHOLE_BYTES = 2**24


def token_checksums(run: RunFolder) -> dict[str, str]:
    return checksums(run.path, f"{run.data.name}/*", f"{run.tokenizer.name}/**/*")


def damaged_tokens(run: RunFolder) -> str | None:
    """Says what is wrong with `data/` or `tokenizer/`. Until checksums are recorded, only sizes are compared.

    Large files are left to be checked as they are read, until a reader has met damage.
    """
    if expected := run.record().token_checksums:
        later = _checked_as_read(run)
        damage = first_difference(run.path, {name: known for name, known in expected.items() if name not in later})
        if not damage and not later:
            with suppress(OSError):  # What that reader met has been mended, or was an error of reading.
                (run.data / DAMAGE_MARK).unlink()
        return damage
    try:
        read_manifest(run.data)
    except Refusal:
        return "data/ is incomplete"
    return None if run.tokenizer.exists() else "tokenizer/ is missing"


def _checked_as_read(run: RunFolder) -> set[str]:
    """Names the large files whose blocks have checksums, provided that all files have their sizes."""
    with suppress(Refusal):
        sizes = read_manifest(run.data)["sizes"]
        if SUMS in sizes and not (run.data / DAMAGE_MARK).exists():
            return {f"{run.data.name}/{name}" for name, size in sizes.items() if size > CHECKED_WHOLE_BYTES}
    return set()


def require_whole_tokens(run: RunFolder) -> None:
    if damage := damaged_tokens(run):
        fix = f"`{command_line('ftlaunch', 'resume', run.path)}` prepares them again"
        raise refuse("data_store", f"the tokens of {run.path} are damaged: {damage}", fix)


def stored_identity(folder: Path) -> Identity | None:
    """Returns that of `base/`, or of the model under the adapter that is merged into it, if it is recorded."""
    known = stored(folder / BASE_IDENTITY)
    return from_json(Identity, known) if "sampled" in known else None


def has_whole_base(run: RunFolder) -> bool:
    known = stored_identity(run.base)
    return is_same(ModelFiles.local(run.base), known) if known else (run.base / "config.json").exists()


def own_base(run: RunFolder) -> Path | None:
    """`base/`, if the run starts from that and not from the named model."""
    if not (run.base.exists() or run.record().always_needs_base):
        return None
    if not has_whole_base(run):
        fix = f"`{command_line('ftlaunch', 'resume', run.path)}` writes them again"
        raise refuse("run_changed", f"the starting weights in {run.base} are missing or damaged", fix)
    return run.base


def same_model(files: ModelFiles, known: Identity, user: Path) -> ModelFiles:
    """The files that `user` was trained on, at `files` or where they were set aside."""
    if found := find_same(files, known):
        return found
    message = f"the model in {files.folder} has changed since {user} was trained on it"
    raise refuse("run_changed", message, "put the earlier files back there, or train again from the new ones")
