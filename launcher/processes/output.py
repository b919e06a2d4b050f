"""Copies all that a child and its own children print to a log, without secrets."""

import codecs
import re
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from ftlaunch.common.secrets import redacted

LAST_LINES = 2000
BLOCK_BYTES = 2**16
DRAIN_SECONDS = 1.0
"""A process that the child has left behind may hold the pipe open for ever."""
LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class Output:
    """Reads a child's pipe in a thread. Compiled code and subprocesses write to that pipe too."""

    def __init__(self, open_pipe: Callable[[], IO[bytes]], log: Path, on_line: Callable[[str], None] | None) -> None:
        """`open_pipe` gives an unbuffered stream. It and `on_line` are called in the thread."""
        self.characters = 0
        """How much the child has printed."""
        self._on_line = on_line
        self._last_lines: deque[str] = deque(maxlen=LAST_LINES)
        self._is_drained = False
        self._log = log.open("ab", buffering=0)
        self._thread = threading.Thread(target=self._copy, args=[open_pipe], daemon=True)
        self._thread.start()

    def drain(self) -> None:
        """Waits for the last words of a child that has ended."""
        if not self._is_drained:
            self._is_drained = True
            self._thread.join(DRAIN_SECONDS)

    def last_lines(self) -> list[str]:
        """Returns the end of the output, which a full disk may have kept from the log."""
        return list(self._last_lines.copy())

    def _copy(self, open_pipe: Callable[[], IO[bytes]]) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        unfinished = ""
        with self._log, open_pipe() as pipe:
            while block := pipe.read(BLOCK_BYTES):
                text = unfinished + decoder.decode(block)
                self.characters += len(text) - len(unfinished)
                end = _end_of_whole_lines(text)
                self._write(text[:end])
                unfinished = text[end:]
            self._write(unfinished)

    def _write(self, text: str) -> None:
        text = redacted(text)
        with suppress(OSError):  # The disk may be full.
            self._log.write(text.encode())
        for line in LINE.findall(text):
            self._last_lines.append(line)
            if self._on_line:
                self._on_line(line)


def _end_of_whole_lines(text: str) -> int:
    """Finds where a text can be cut without splitting a secret: after a line or, in an endless one, after a word."""
    end = max(text.rfind("\n"), text.rfind("\r")) + 1
    if len(text) - end < BLOCK_BYTES:
        return end
    return max(text.rfind(" ") + 1, len(text) - BLOCK_BYTES // 2)
