"""Reads the lines of a log of any size and encoding, plain or gzipped, in bounded memory."""

import codecs
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import IO

from ftlaunch.common.text import detect_encoding
from ftlaunch.failures.log_lines import LONGEST_LINE

BLOCK_BYTES = 2**16


def read_log(stream: IO[bytes]) -> Iterator[str]:
    blocks = _unpacked(stream)
    start = b"".join(islice(blocks, 4))
    # A log is read even where bytes are damaged, as they are when several processes write to it.
    encoding = detect_encoding([start[: len(start) // 4 * 4]]) or "utf-8"
    rest = ""
    for text in codecs.iterdecode(chain([start], blocks), encoding, "replace"):
        *lines, rest = re.split(r"\r\n?|\n", rest + text.replace("\0", ""))
        yield from lines
        if len(rest) > 2 * LONGEST_LINE:  # Of an endless line, only the two ends are read.
            rest = rest[:LONGEST_LINE] + rest[-LONGEST_LINE:]
    yield rest


def _unpacked(stream: IO[bytes]) -> Iterator[bytes]:
    """Yields the log's blocks. A killed job leaves its archive cut short; what comes before the cut still counts."""
    block = stream.read(BLOCK_BYTES)
    if not block.startswith(b"\x1f\x8b"):
        yield from chain([block], iter(lambda: stream.read(BLOCK_BYTES), b""))
        return
    archive = zlib.decompressobj(wbits=31)
    with suppress(zlib.error):
        while (unpacked := archive.decompress(block, BLOCK_BYTES)) or block:
            yield unpacked
            block = archive.unused_data or archive.unconsumed_tail or stream.read(BLOCK_BYTES)
            if archive.eof:  # Archives that were appended to have several members.
                archive = zlib.decompressobj(wbits=31)
