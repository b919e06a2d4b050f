"""The guard on what commands write: a file is replaced only if ftlaunch wrote it and nobody has edited it since.

A page or a config shows that by its seal (`seals.py`). Tables and other formats have no place for one, so the cache
keeps a receipt with the checksum of what was last written at each path. A file with neither is the user's.
"""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from ftlaunch.common.files import atomic_write, cache_root, checksum, digest_of, free_name, naming_errors
from ftlaunch.common.seals import has_unbroken_seal
from ftlaunch.common.system import flush_to_disk, rename
from ftlaunch.findings import refuse

LARGEST_SEALED_BYTES = 2**26
OVERWRITE_FIX = "give -o another name, or add --overwrite to replace it"


def is_replaceable(path: Path) -> bool:
    """Returns whether nothing of the user's would be lost with what is at `path`."""
    if not path.is_file():
        return not path.exists()
    size = path.stat().st_size
    if size == 0:
        return True
    with suppress(OSError):
        if _receipt_of(path).read_text(encoding="utf-8") == checksum(path):
            return True
    return size <= LARGEST_SEALED_BYTES and has_unbroken_seal(path.read_bytes().decode(errors="surrogateescape"))


def _receipt_of(path: Path) -> Path:
    return cache_root() / "written" / digest_of(path.resolve())


def _keep_receipt(path: Path) -> None:
    with suppress(OSError):  # Without a receipt, the file only counts as the user's.
        receipt = _receipt_of(path)
        receipt.parent.mkdir(parents=True, exist_ok=True)
        atomic_write(receipt, checksum(path))


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Keeps other ftlaunch commands from writing `path`, and makes the folder that it goes in."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.with_name(f".writing-{path.name}.lock")
    lock = FileLock(file)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        fix = "wait for it, or choose another name"
        raise refuse("run_in_use", f"another ftlaunch command is writing {path}", fix) from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes the file only as the lock is released.
            file.unlink()
        lock.release()


@dataclass(frozen=True)
class Output:
    """A file that the user has asked a command to write. Call `check` before any long work."""

    path: Path
    overwrite: bool = False
    fix: str = OVERWRITE_FIX

    def check(self) -> None:
        """Refuses if writing here would lose something of the user's."""
        if self.path.exists() and not self.path.is_file():
            raise refuse("usage", f"{self.path} is a folder or a device", "name a file")
        if not (self.overwrite or is_replaceable(self.path)):
            message = f"{self.path} exists, and is not known to be an unedited output of ftlaunch"
            raise refuse("output_exists", message, self.fix)

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yields a hidden path to write to, which takes the output's name once the block has ended."""
        target = self.path.resolve()  # A link stays a link.
        staging = target.with_name(f".writing-{target.name}")
        with naming_errors(self.path), locked(target):
            try:
                yield staging
                flush_to_disk(staging)
                self.check()  # The work may have taken hours.
                with suppress(OSError):  # There may be no earlier file, and some mounts have no modes.
                    shutil.copymode(target, staging)
                rename(staging, target)
            finally:
                staging.unlink(missing_ok=True)
            _keep_receipt(target)

    def write_text(self, text: str) -> None:
        with self.writing() as staging:
            staging.write_text(text, encoding="utf-8", errors="backslashreplace", newline="\n")


def set_aside_if_users(path: Path) -> Path | None:
    """Frees a name that is ftlaunch's own, such as a run's `report.html`. Returns where the user's file went."""
    if is_replaceable(path):
        return None
    return rename(path, free_name(path.parent, f"{path.stem}-kept", path.suffix))


def write_own_file(path: Path, text: str) -> None:
    """Writes under a name that is ftlaunch's own. What the user has put or edited there gets another name first."""
    set_aside_if_users(path)
    atomic_write(path, text)
    _keep_receipt(path)
