"""Keeps secrets out of what is stored or shown. One is known by the variable that holds it, or by its shape."""

import os
import re
import sys
from typing import Any

MASK = "***"
SHORTEST_SECRET, SHORTEST_OF_A_SERVICE = 8, 4
SERVICES = ("HF_", "HUGGING_FACE_", "WANDB_", "MLFLOW_")
_SECRET_WORD = "(?:TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|KEY|KEY_ID|APIKEY|CONNECTION_STRING)"
_SECRET_NAME = re.compile(rf"(?:^|_){_SECRET_WORD}(?:_?\d+)?$", re.IGNORECASE)
_REFERENCE = re.compile(r"<\$(\w+)>")
"""Stands in a stored config for the value of a variable."""
_VALUE = r"""(?!["']?(?:[$`]|<\$)|VALUE\b)(?:"[^"\n]+"|'[^'\n]+'|[^\s"';&]+)"""
_SHAPES = re.compile(
    r"\b(?:hf_|gh[pousr]_|AKIA)[A-Za-z0-9]{16,}|\bsk-(?:[a-z0-9]+-){0,2}\w{20}[\w-]*"
    r"|(?<=://)[^/\s:@]+:(?!<\$|\d+/)[^\s@]{1,256}(?=@)"
    rf"|(?P<lead>\b(?:[A-Z0-9]+_){{0,8}}{_SECRET_WORD}=|Bearer |\bwandb login (?=\w{{20}})"
    rf"|(?i:(?:[?&]|--|\b(?=pass|api))[\w-]{{0,16}}(?:token|password|secret|api[_-]?key|credential|sig|signature)=)"
    rf"|--(?:token|password|api-key) ){_VALUE}"
)


def _secret_variables() -> list[tuple[str, str]]:
    """Names and values, longest first: one may be part of another. A path to a file of secrets is none."""
    secrets = []
    for name in filter(_SECRET_NAME.search, os.environ):
        value, shortest = os.environ[name], SHORTEST_OF_A_SERVICE if name.startswith(SERVICES) else SHORTEST_SECRET
        if len(value) >= shortest and not os.path.isfile(value):  # noqa: PTH113
            secrets.append((name, value))
    return sorted(secrets, key=lambda each: (-len(each[1]), each[0]))


def _without_shapes(text: str) -> str:
    return _SHAPES.sub(lambda match: (match["lead"] or "") + MASK, text)


def redacted(text: str) -> str:
    for _, value in _secret_variables():
        text = text.replace(value, MASK)
    return _without_shapes(text)


def concealed(text: str) -> str:
    """Like `redacted`, but it names the variable that held a secret, so that `revealed` can put it back."""
    for name, value in _secret_variables():
        text = text.replace(value, f"<${name}>")
    return _without_shapes(text)


def revealed(text: str) -> str:
    secrets = dict(_secret_variables())
    return _REFERENCE.sub(lambda match: secrets.get(match[1], match[0]), text)


def anonymous(text: str) -> str:
    """The same for two texts that differ only in their secrets, whether or not these are concealed."""
    return _without_shapes(_REFERENCE.sub(MASK, concealed(text)))


def lacks_a_secret(text: str) -> bool:
    """Whether something was concealed that could not be put back."""
    return MASK in text or bool(_REFERENCE.search(text))


def redact_output() -> None:
    """Redacts all that Python code in this process prints. The streams stay the same objects: loggers hold them."""

    def wrap(stream: Any) -> None:
        write = stream.write
        stream.write = lambda text: write(redacted(text))

    wrap(sys.stdout)
    wrap(sys.stderr)
