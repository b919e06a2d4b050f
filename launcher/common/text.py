"""Tells the encoding of bytes that are meant as text."""

import re
from collections.abc import Iterable

ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
BLOCK_BYTES = 4096
_SAMPLE_BYTES = 2**20
# A sample cannot end before a continuation byte or the second half of a surrogate pair.
_INSIDE_CHARACTER = re.compile(rb"[\x80-\xbf]|.?[\xdc-\xdf]", re.DOTALL)


def detect_encoding(blocks: Iterable[bytes]) -> str | None:
    """The one of `ENCODINGS` that charset-normalizer finds, if any, in blocks of `BLOCK_BYTES`."""
    from charset_normalizer import from_bytes

    match = from_bytes(_sample(blocks), cp_isolation=ENCODINGS, preemptive_behaviour=False).best()
    return match.encoding if match else None


def _sample(blocks: Iterable[bytes]) -> bytes:
    """The first block, and later ones that are not plain ASCII: a huge file's only accent may be on its last line."""
    sample = bytearray()
    for block in blocks:
        if len(sample) >= _SAMPLE_BYTES:
            ends = (at for at in range(len(sample) - 4, 0, -4) if not _INSIDE_CHARACTER.match(sample, at))
            return bytes(sample[: next(ends, None)])
        if not sample or not block.isascii():
            sample += block
    return bytes(sample)
