"""What each Python process of the command tells the supervisor as it exits."""

from __future__ import annotations

import contextlib
import os
import sys


def report_exit() -> None:
    """Names the user's own files that ran, and says whether an exception has ended the process."""
    from .link import Link

    with contextlib.suppress(OSError, KeyError):  # The run may be over, or the script may have cleared its variables.
        Link().send("exited", pid=os.getpid(), has_crashed=hasattr(sys, "last_value"), sources=_own_sources())


def _own_sources() -> list[str]:
    """Lists the script and the modules that it has imported, without Python's, the libraries' and ours."""
    from pathlib import Path

    ours = Path(__file__).parent.parent
    libraries = tuple(f"{folder}{os.sep}" for folder in (Path(os.__file__).parent, ours))
    # Read from the dictionary, since a lazy module would import something to find an attribute.
    files = [getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())]
    files += sys.argv[:1]  # Python has taken the script's own `__file__` away by now.
    return [
        str(Path(file).absolute())
        for file in files
        if isinstance(file, str) and file.endswith(".py") and "-packages" not in file and not file.startswith(libraries)
    ]
