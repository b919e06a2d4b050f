"""Reads a log of any size and encoding in bounded memory, and passes on only the lines that can matter."""

import codecs
import gzip
import io
import re
import string
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from ftlaunch.failures.log_lines import LONGEST_LINE

BLOCK_BYTES = 2**20
# Every line that a signature or the reader reacts to holds one of these, in lower case and without its digits.
WORDS = (
    r"error|exception|traceback|fail|fault|fatal|kill|abort|terminated|cancelled|signal|sigsegv|sigbus|sigill|sigfpe|"
    r"sigabrt|exit|code|status|memory|alloc|out_of_me|oom[-_]|nan\b|inf\b|infinity|non-finite|assert|index|device|"
    r"driver|gpu\b|cuda|nvrm|xid|nccl|gloo|peer|timeout|timed out|stuck|progress for|blocked for|lockup|space|quota|"
    r"too large|too small|denied|forbidden|unauthorized|invalid|illegal|corruption|restricted|read-only|support|"
    r"dtype|not implemented|scalar type|requires|loss scale|connect|reach '|train_runtime|training complete|finished|"
    r"retries|resolution|gated|file named|valid model|incompleteread|unexpected pos|torch_|ptx|dispatched|"
    r"batch size found|probability tensor|out of bounds|off the bus|uncorrectable|kernel image|incompatibility|"
    r"placeholder|input type|type at::|loaded with|loaded in|eaddrinuse|offlinemode|nan values|stopiteration|"
    r"/dev/shm|uniform|unscale|storagefull|object of backend|busy or"
)
KEYWORDS = [re.compile(word.encode()) for word in WORDS.split("|")]
"""One search each: Python finds a literal many times faster than one of many alternatives."""
LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode() + b"\r", string.ascii_lowercase.encode() + b"\n")
DIGITS = string.digits.encode()


class _Rejoined(io.RawIOBase):
    """A stream with its first bytes put back, which a pipe cannot do by seeking."""

    def __init__(self, head: bytes, rest: IO[bytes]) -> None:
        self._head, self._rest = io.BytesIO(head), rest

    def read(self, size: int = -1, /) -> bytes:
        return self._head.read(size) or self._rest.read(size)


def _unpacked(stream: IO[bytes]) -> Iterator[bytes]:
    block = stream.read(BLOCK_BYTES)
    if block.startswith(b"\x1f\x8b"):
        # A killed job leaves its archive cut short; what comes before the cut still counts.
        with gzip.GzipFile(fileobj=_Rejoined(block, stream)) as archive, suppress(EOFError, zlib.error):
            while block := archive.read1(BLOCK_BYTES):
                yield block
        return
    while block:
        yield block
        block = stream.read(BLOCK_BYTES)


def _wide_encoding(start: bytes) -> str | None:
    """PowerShell redirects to UTF-16, and `tail` cuts its mark off."""
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    even, odd = start[:2000:2], start[1:2000:2]
    for zeros, letters, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2 and letters.count(0) < len(letters) / 10:
            return encoding
    return None


def _as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    first = next(blocks, b"")
    encoding = _wide_encoding(first)
    decoder = codecs.getincrementaldecoder(encoding)("replace") if encoding else None
    yield decoder.decode(first).encode() if decoder else first
    for block in blocks:
        yield decoder.decode(block).encode() if decoder else block


def _whole_lines(blocks: Iterator[bytes]) -> Iterator[bytes]:
    rest = b""
    for block in blocks:
        data = rest + block
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        yield data[:end]
        rest = data[end:]
        if len(rest) > BLOCK_BYTES:  # Of an endless line, only the two ends are read.
            rest = rest[:LONGEST_LINE] + rest[-LONGEST_LINE:]
    yield rest


def _telling_lines(block: bytes) -> Iterator[bytes]:
    # Without their digits, most lines of a training log are the same few, and only those few are searched.
    shapes = block.translate(LOWER_CASE, DIGITS).split(b"\n")
    distinct = b"\n".join(set(shapes))
    telling = set()
    for keyword in KEYWORDS:
        position = 0
        while found := keyword.search(distinct, position):
            position = distinct.find(b"\n", found.end()) % (len(distinct) + 1)
            telling.add(distinct[distinct.rfind(b"\n", 0, found.start()) + 1 : position])
    has_steps = b"loss" in distinct
    if not (telling or has_steps):
        return
    lines, progress = block.replace(b"\r", b"\n").split(b"\n"), 0
    marked = [number for number, shape in enumerate(shapes) if shape in telling] if telling else []
    for number in [*marked, len(lines)]:
        # The last steps logged before each telling line show whether training outlived the one before.
        if has_steps:
            steps = (each for each in range(number - 1, progress - 1, -1) if b"loss" in shapes[each])
            yield from reversed([lines[each] for each, _ in zip(steps, range(3), strict=False)])
        yield from lines[number : number + 1]
        progress = number + 1


def read_log(stream: IO[bytes]) -> Iterator[str]:
    for block in _whole_lines(_as_utf8(_unpacked(stream))):
        for line in _telling_lines(block):
            yield line.decode(errors="replace")
