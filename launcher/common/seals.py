"""A comment with a text's own checksum, which shows wherever the text is moved that nobody has edited it."""

import re

import xxhash

HTML_COMMENT = "<!-- {} -->"
HASH_COMMENT = "# {}"
SEAL_LINE = re.compile(r"^(?:#|<!--) Written by `ftlaunch \w+` \((\w+)\)\.(?: -->)?\r?\n", re.MULTILINE)


def seal_line(text: str, command: str, comment: str) -> str:
    """Returns the line to put before or after `text`. `comment` is the form of a comment in its language."""
    return comment.format(f"Written by `ftlaunch {command}` ({_checksum(text)}).") + "\n"


def has_unbroken_seal(text: str) -> bool:
    seal = SEAL_LINE.search(text)
    if not seal:
        return False
    return seal[1] == _checksum(text[: seal.start()] + text[seal.end() :])


def _checksum(text: str) -> str:
    """Git may change the line ends, which is no edit."""
    return xxhash.xxh32_hexdigest(text.replace("\r\n", "\n").encode(errors="backslashreplace"))
