"""Checksums of the files that decide what a command does, so that an edited script is not taken for the same one."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ftlaunch.common.files import checksum

LARGEST_READ = 2**26
"""A larger file is known by its size."""
INPUTS = (".py", ".sh", ".bash", ".ipynb", ".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini")
"""The endings of files that a command reads, but does not write."""
GENERATED = re.compile(r"cache$|^torchinductor|^transformers_modules$|^evaluate_modules$|^datasets_modules$")
EDITED = "edited while it ran"


def named_files(words: list[str], folder: Path) -> Iterator[Path]:
    """Yields the files that a command's words name, also after `=` or inside a shell's command."""
    for position, word in enumerate(words):
        for part in {word, *word.replace("=", " ").replace(";", " ").split()}:
            with suppress(OSError, ValueError):  # A word may be too long for a path.
                file = folder / part
                if file.is_file() and (position or _is_a_script(file)):
                    yield Path(os.path.normpath(file))


def _is_a_script(program: Path) -> bool:
    with program.open("rb") as file:
        return file.read(2) == b"#!" and not program.with_name("python").exists()


def is_own_code(module: Path) -> bool:
    """Returns False for code that libraries write into their caches as they run."""
    return not any(GENERATED.search(folder) for folder in module.parent.parts)


def fingerprints(files: Iterable[Path], *, started: float | None = None) -> dict[str, str]:
    """`started` is when the command began. Code that was written since may not be the code that ran."""
    found = {}
    for file in files:
        with suppress(OSError):
            status = file.stat()
            if started and file.suffix in INPUTS and status.st_mtime > started:
                found[str(file)] = EDITED
            else:
                found[str(file)] = checksum(file) if status.st_size <= LARGEST_READ else f"{status.st_size} bytes"
    return found


def changed_files(recorded: dict[str, str]) -> list[str]:
    """Lists the recorded files that are still there and differ."""
    return [name for name, now in fingerprints(map(Path, recorded)).items() if now != recorded[name]]
