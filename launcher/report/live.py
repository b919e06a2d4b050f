"""Keeps `report.html` current while a run trains. The page reloads itself, so it needs no server."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ftlaunch.report.page import REFRESH_SECONDS, write_report
from ftlaunch.run.folder import RunFolder

FIRST_SECONDS = 2
MOST_SHARE_OF_TIME = 0.02
"""Of one core. The page of a long history takes seconds to write, and is then written less often."""


@contextmanager
def kept_current(run: RunFolder) -> Iterator[None]:
    """Writes the report again and again, in a thread, until the block ends."""
    is_over = threading.Event()

    def keep_writing() -> None:
        pause: float = FIRST_SECONDS
        shown_bytes = 0
        while not is_over.wait(pause):
            began = time.monotonic()
            with suppress(OSError):  # The disk may be full.
                if (size := run.events_file.stat().st_size) != shown_bytes:
                    write_report(run)
                    shown_bytes = size
            pause = max(REFRESH_SECONDS, (time.monotonic() - began) / MOST_SHARE_OF_TIME)

    writer = threading.Thread(target=keep_writing, daemon=True)
    writer.start()
    try:
        yield
    finally:
        is_over.set()
        writer.join()
