"""Decides from the name of an option or a variable, and from its value, whether the value is a secret."""

import os
import re

SHORTEST_GUESS = 8
"""Under a name that may or may not mean a secret, a shorter value is taken for an ordinary word."""
SECRET_WORDS = {"password", "passwd", "passphrase", "secret", "credential", "credentials", "apikey", "authorization"}
AMBIGUOUS_WORDS = {"token", "key", "pass", "auth", "pat"}
"""`--hf_token` is a secret and `--eos_token` is none, so the word before one of these decides."""
OF_ACCESS = {
    *("api", "access", "auth", "secret", "private", "session", "bearer", "refresh", "client", "account", "license"),
    *("hf", "hub", "huggingface", "face", "wandb", "mlflow", "comet", "neptune", "openai", "github", "aws", "db"),
}
OF_TEXT = {
    *("eos", "bos", "eot", "eod", "pad", "padding", "unk", "sep", "cls", "mask", "stop", "start", "end", "special"),
    *("new", "add", "added", "first", "last", "next", "per", "max", "min", "num", "placeholder", "initializer"),
    *("image", "audio", "video", "think", "instance", "class", "trigger", "prefix", "suffix", "middle"),
    *("input", "output", "text", "prompt", "response", "completion", "question", "answer", "chosen", "rejected"),
    *("label", "target", "content", "message", "messages", "column", "data", "dataset", "metric", "sort", "cache"),
}
QUALIFIERS = {"base", "read", "write", "admin", "prod", "production", "staging", "dev", "test", "old", "new", "backup"}
"""Words that tell one secret of a kind from another, as in `HF_TOKEN_WRITE`."""
ADDRESSES_THAT_GIVE_ACCESS = re.compile(
    r"\b(connection string|webhook|webhook url|dsn|otlp( \w+)? headers|notify to|(notify|apprise) urls?)$"
)
NO_SECRET_VALUE = re.compile(r"(?i:true|false|none|null|value)|<.*>|\[.*\]|\$([({].*|[A-Z_]+)|`.*|--.*|\*+|", re.DOTALL)
"""A switch, a tokenizer's special token, a reference to a secret, the next option, or a mask."""


def _words(name: str) -> list[str]:
    """Splits `--wandb.apiKey2` into `wandb`, `api` and `key`."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    while len(words) > 2 and words[-1] in QUALIFIERS:
        words.pop()
    if words[-2:] == ["key", "id"]:
        return words[:-1]
    if len(words) > 1 and words[-1] in ("keys", "pwd"):  # PWD alone is the working directory.
        return [*words[:-1], "key"]
    if ADDRESSES_THAT_GIVE_ACCESS.search(" ".join(words)) or "".join(words).endswith("password"):
        return ["secret"]
    return words


def always_names_a_secret(name: str) -> bool:
    """Whether a name such as `password` or `hub_token` leaves no doubt."""
    *_, before, last = ["", "", *_words(name)]
    return last in SECRET_WORDS or (last in AMBIGUOUS_WORDS and before in OF_ACCESS)


def may_name_a_secret(name: str) -> bool:
    """Whether a name is one such as `password`, `token` or `judge_key`, but not `pad_token` or `text_key`."""
    *_, before, last = ["", "", *_words(name)]
    is_plural = name.lower().endswith("keys")  # Most lists of keys name columns or weights.
    is_ambiguous = last in AMBIGUOUS_WORDS and (before in OF_ACCESS if is_plural else before not in OF_TEXT)
    return last in SECRET_WORDS or is_ambiguous


def is_secret(name: str, value: str) -> bool:
    """Whether an option or a variable holds a secret. The path to a file of secrets is none."""
    if not may_name_a_secret(name) or NO_SECRET_VALUE.fullmatch(value):
        return False
    if os.path.isfile(value):  # noqa: PTH113 (pathlib raises on a long value)
        return False
    return always_names_a_secret(name) or name == "--token" or len(value) >= SHORTEST_GUESS
