"""The keys of messages and parts: their spellings, the flags that say what is learned, and the ones we do not know."""

import re
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any

from ftlaunch.data.rows import BadRow, as_text

# Each flag, and the value with which it says that the turn is learned.
FLAGS = {
    **dict.fromkeys(["weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"], True),
    **dict.fromkeys(["train", "training", "trainable", "train_on", "learn", "compute_loss"], True),
    "masked": False,
}
_TRUTH = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}
# Words in a key that may hold a flag, or content that would be missing from the example.
_WEIGHTY = re.compile(
    r"(^|_)(loss|weights?|mask\w*|train\w*|learn\w*|skip|ignored?|excluded?|think\w*|thoughts?|reasoning|calls?|"
    r"responses|candidates|rejected|images?|audios?|videos?)(_|$)"
)


@lru_cache(maxsize=1024)
def _snake(key: Any) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(key).strip()).lower()


def snake_keys(value: dict[Any, Any]) -> dict[str, Any]:
    """`value` without its nulls, and with `toolUse` or ` Role` spelled `tool_use` and `role`."""
    return {_snake(key): item for key, item in value.items() if item is not None}


def first_of(value: dict[str, Any], keys: Iterable[str]) -> Any:
    return next((value[key] for key in keys if key in value), None)


def truth(value: Any) -> bool | None:
    """What a cell or flag says; None where that is neither yes nor no."""
    return _TRUTH.get(str(value).strip().lower())


def is_learned(turn: dict[str, Any]) -> bool | None:
    """What the turn's flags say; None where it has none."""
    said = []
    for key in sorted(turn.keys() & FLAGS.keys()):
        if (value := truth(turn[key])) is None:
            fix = "use 1 or true for a turn that is learned, and 0 or false for one that is not"
            raise BadRow(f'has a "{key}" that is neither 0 nor 1', fix, as_text(turn[key])[:40])
        said.append(value == FLAGS[key])
    return all(said) if said else None


def check_keys(value: dict[str, Any], known: Container[str], remarks: set[str]) -> None:
    """Names the keys that are not read: in a remark, or as a bad row where one may change what is learned."""
    unknown = sorted(key[:40] for key in value if key not in known and value[key] not in ("", [], {}))
    for key in filter(_WEIGHTY.search, unknown):
        fix = 'replace that key: "weight": 0 leaves a message unlearned, and only its "content" and calls are shown'
        raise BadRow(f'has the key "{key}" in a message, which may change what is learned but is not understood', fix)
    remarks.update(f"unknown_key:{key}" for key in unknown)
