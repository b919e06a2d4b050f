"""Keeps secrets out of what is stored or shown.

A secret is known by the variable or the option that holds it, and is then masked wherever its value appears. Any other
is known only by its shape.
"""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

from ftlaunch.common.secret_names import SHORTEST_GUESS, always_names_a_secret, is_secret, may_name_a_secret

MASK = "***"
SHORTEST_SECRET = 4
"""Masking a shorter value wherever it appears would garble the text, and so give the value away."""
SERVICES = ("HF_", "HUGGING_FACE_", "WANDB_", "MLFLOW_")
REFERENCE = re.compile(r"<\$(\w+)>")
"""Stands for a secret in stored text, and names the variable that holds it."""
_SHAPES = re.compile(
    r"\b(?:hf_|gh[pousr]_|AKIA)[A-Za-z0-9]{16,}|\b(?:wandb_v1_|github_pat_)\w{20,}"
    r"|\bsk-(?:[a-z0-9]+-){0,2}\w{20}[\w-]*"
    r"|(?<=://)[^/\s:@]*:(?!<\$|\d+/)[^\s@]{1,256}(?:@[^\s@/?#,'\"]{1,256}){0,8}(?=@)"
    r"|(?P<lead>Bearer |\bwandb login (?=\w{20})"
    r"|(?i:[?&][\w-]{0,16}(?:token|credential|sig|signature|password|secret)=|[?&](?:api[_-]?)?key=))"
    r"""(?![$`]|<\$)[^\s"';&\\]+"""
)
_ASSIGNMENT = re.compile(
    r"(?<![\w.-])(?=[\w.-]{0,60}?(?i:token|key|pa[st]|pwd|secret|credential|auth|connection|webhook|dsn))"
    r"(?:(?P<option>--[\w.-]+)(?:=| +)|(?P<name>[\w.-]+)(?:=|[\"']?: (?=[\"'])))"
    r"""(?P<value>"[^"\n]+"|'[^'\n]+'|[^\s"';&\\]+)"""
)
"""`--name value`, `name=value` or `"name": "value"`, within any text."""
_OPTION = re.compile(r"--?[A-Za-z][\w.-]*")
_SETTING = re.compile(r"([-+]{0,2}[\w.-]+)=(.*)", re.DOTALL)

_given_secrets: set[str] = set()
"""The values that `remember_secrets` has found."""


def remember_secrets(words: Sequence[str]) -> None:
    """Finds the secrets among a command's words, so that this process masks them from now on, wherever they appear."""
    for _, value in _secrets_among(words):
        _given_secrets.add(value)
    for word in words:  # One word may be a whole command, as under `bash -c`.
        for match in filter(_assigns_a_secret, _ASSIGNMENT.finditer(word)):
            _given_secrets.add(match["value"].strip("\"'"))


def remember_secret(value: str) -> None:
    """Masks a value from now on that is known to be a secret, whatever it looks like."""
    if not lacks_a_secret(value):
        _given_secrets.add(value)


def concealed_whole(value: str) -> str:
    """Conceals a value that is a secret from end to end. It is stored only as the name of a variable that holds it."""
    reference = concealed(value)
    return reference if REFERENCE.fullmatch(reference) else MASK


def _secrets_among(words: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Yields the place and the secret of each word that is a secret option's value, or ends in one."""
    for place, (before, word) in enumerate(pairwise(["", *words])):
        setting = _SETTING.fullmatch(word)
        if _OPTION.fullmatch(before) and is_secret(before, word):
            yield place, word
        elif setting and is_secret(setting[1], setting[2]):
            yield place, setting[2]


def _assigns_a_secret(match: re.Match[str]) -> bool:
    name = match["option"] or match["name"]
    # Elsewhere than in an option or a variable, `key=` and `token=` are mostly source code.
    is_plain = match["option"] or name.isupper() or always_names_a_secret(name)
    return bool(is_plain) and is_secret(name, match["value"].strip("\"'"))


@cache
def _may_hold_a_secret(variable: str) -> bool:
    return may_name_a_secret(variable)


def _secret_variables() -> list[tuple[str, str]]:
    """Lists names and values, longest first: one may be part of another."""
    secrets = []
    for name in filter(_may_hold_a_secret, os.environ):
        value = os.environ[name]
        shortest = SHORTEST_SECRET if name.startswith(SERVICES) else SHORTEST_GUESS
        if len(value) >= shortest and is_secret(name, value):
            secrets.append((name, value))
    return sorted(secrets, key=lambda each: (-len(each[1]), each[0]))


def _without_shapes(text: str) -> str:
    def masked(match: re.Match[str]) -> str:
        lead = match[0].removesuffix(match["value"])
        if not _assigns_a_secret(match):
            return lead + _ASSIGNMENT.sub(masked, match["value"])
        quote = match["value"][0] if match["value"][0] in "\"'" else ""
        return lead + quote + MASK + quote

    text = _SHAPES.sub(lambda match: (match["lead"] or "") + MASK, text)
    return _ASSIGNMENT.sub(masked, text)


def redacted(text: str) -> str:
    """Masks every secret in a text."""
    values = {value for _, value in _secret_variables()} | _given_secrets
    # A log is masked as its lines arrive, and a private key has many.
    values |= {line for value in values for line in value.splitlines() if len(line) >= SHORTEST_GUESS}
    for value in sorted(values, key=len, reverse=True):
        if len(value) >= SHORTEST_SECRET:
            text = text.replace(value, MASK)
    return _without_shapes(text)


def concealed(text: str) -> str:
    """Masks the secrets in a text that is stored. It names a variable that held one, so that `revealed` finds it."""
    for name, value in _secret_variables():
        text = text.replace(value, f"<${name}>")
    return _without_shapes(text)


def concealed_words(words: Sequence[str]) -> list[str]:
    """Conceals the secrets in a command, where an option and its value may be two words."""
    hidden = [concealed(word) for word in words]
    for place, value in _secrets_among(words):
        hidden[place] = words[place].removesuffix(value) + concealed_whole(value)
    for value in _given_secrets:
        if len(value) >= SHORTEST_GUESS:
            hidden = [word.replace(value, MASK) for word in hidden]
    return hidden


def revealed(text: str) -> str:
    """Puts back the secrets that `concealed` has replaced by their variables' names."""
    secrets = dict(_secret_variables())
    return REFERENCE.sub(lambda match: secrets.get(match[1], match[0]), text)


def anonymous(text: str) -> str:
    """Gives the same for two texts that differ only in their secrets, whether or not these are concealed."""
    return _without_shapes(REFERENCE.sub(MASK, concealed(text)))


def anonymous_words(words: Sequence[str]) -> list[str]:
    """Does for a command what `anonymous` does for a text."""
    return [anonymous(word) for word in concealed_words(words)]


def lacks_a_secret(text: str) -> bool:
    """Whether something was concealed that could not be put back."""
    return MASK in text or bool(REFERENCE.search(text))


def redact_output() -> None:
    """Masks what Python code in this process prints, since only it knows the variables that it has set itself."""

    def wrap(stream: Any) -> None:
        write = stream.write
        stream.write = lambda text: write(redacted(text))  # The stream stays the same object: loggers hold it.

    wrap(sys.stdout)
    wrap(sys.stderr)
