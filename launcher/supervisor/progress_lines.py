"""Reads a step and a loss from one line that a training loop has printed."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ftlaunch.findings import Finding, error

LONGEST_LINE = 2000
COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]|\x08")
COUNT = r"\d{1,3}(?:,\d{3})+(?!\d)|\d{1,15}"
NUMBER = r"[-+]?(?:nan|inf(?:inity)?|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)(?!\w|\.\d)"
PADDED_WORD = re.compile(r"\b(nan|inf)\.0+\b")
"""Lightning's bar gives decimals even to these."""
IS = r"""['"]?\s*(?:[:=#]|is\b)?\s*[\[('"]?\s*"""
"""What stands between a name and its value."""
OUT_OF = rf"(?:\s*(?:/|of\b)\s*(?P<total>{COUNT}))?"
HELD_OUT = r"val|valid|validation|validating|eval|evaluation|evaluating|test|testing|dev|sanity|predicting"

LOSS = re.compile(
    rf"(?P<name>(?:\b[a-z]+[ ./_-]){{0,2}}\b[\w/]*loss[\w/]*)\b{IS}(?:tensor\(\[?|np\.float\d+\()?(?P<loss>{NUMBER})",
    re.I,
)
NO_TRAINING_LOSS = re.compile(
    rf"(?:^|[ ./_-])(?:{HELD_OUT}|best|min|lowest|scale|scaler|weight|coef)(?:$|[ ./_-])", re.I
)
MAIN_LOSS = re.compile(r"(?:^|\s)(?:(?:train|training|total|lm)[./_])?loss(?:_step|/train)?$", re.I)
STEP = re.compile(
    r"(?<![\w-])(?:(?:global|train|trainer|current|cur)[_/])*"
    rf"(?P<name>step|iter(?:ation|_num)?|it|updates?|num_updates|batch(?:_idx)?){IS}(?P<step>{COUNT})(?![\w%]|\.\d){OUT_OF}",
    re.I,
)
EPOCH = re.compile(rf"(?<![\w-])(?:epoch|ep){IS}(?P<epoch>\d{{1,9}})(?![\d%])(?P<fraction>\.\d+)?{OUT_OF}", re.I)
TQDM = re.compile(
    r"(?P<title>.*?)(?:\d+%\|[^|]*\|\s*(?P<step>\d+)/(?P<total>\d+)|\b(?P<count>\d+)(?:it|step|batch)) \[\d+:\d"
)
FRACTION = re.compile(rf"(?<![\w/.:-])(?P<step>{COUNT})\s*/\s*(?P<total>{COUNT})(?![\w/.])")
RATE = re.compile(rf"(?<![\w-])(?:lr|learning[_ ]rate){IS}(?P<lr>\d[\d.]*(?:e[-+]?\d+)?)", re.I)
EVALUATION = re.compile(rf"^\W*(?:{HELD_OUT})\b", re.I)
TRAINING_TITLE = re.compile(r"^\W*$|^(?!.*(?:dataset|split|tokeniz|generating)).*(?:train|epoch|step|iter)", re.I)
NOT_A_REPORT = re.compile(r"Error\b|^\s+File \"|'train_runtime'|\b(?:every|until|after|will|warm-?up)\b", re.I)


@dataclass(frozen=True, kw_only=True)
class Reading:
    step: int | None = None
    total: int | None = None
    epoch: int | None = None
    epochs: int | None = None
    loss: float | None = None
    lr: float | None = None
    is_bar: bool = False


def check_pattern(pattern: str) -> Iterator[Finding]:
    """Checks `run.progress`."""
    example = r"as in 'run.progress=T(?P<step>\d+) L=(?P<loss>\S+)'"
    try:
        groups = re.compile(pattern).groupindex
    except re.error as problem:
        yield error("config", f"run.progress is no regular expression: {problem}", f"write one, {example}")
        return
    if not groups.keys() & {"step", "loss"}:
        yield error("config", "run.progress has no group named step or loss", f"name them, {example}")


def read_line(line: str, pattern: re.Pattern[str] | None = None) -> Reading | None:
    """Returns what the line says about training. With the user's own `pattern`, nothing else is tried."""
    line = COLOUR.sub("", line[:LONGEST_LINE]).rstrip()
    line = PADDED_WORD.sub(r"\1", line)
    return _by_pattern(line, pattern) if pattern else _by_usual_forms(line)


def _by_pattern(line: str, pattern: re.Pattern[str]) -> Reading | None:
    match = pattern.search(line)
    if not match:
        return None
    found = match.groupdict()
    counts = {name: _count(found.get(name)) for name in ("step", "total", "epoch")}
    return Reading(step=counts["step"], total=counts["total"], epoch=counts["epoch"], loss=_number(found.get("loss")))


def _by_usual_forms(line: str) -> Reading | None:
    lowered = line.lower()
    if not any(word in lowered for word in ("loss", "step", "iter", "epoch", "%|")) or EVALUATION.match(line):
        return None
    loss = _loss(line) if "loss" in lowered else None
    if NOT_A_REPORT.search(line) and (loss is None or "Error" in line or "train_runtime" in line):
        return None
    if loss is not None and not math.isfinite(loss) and "skip" in lowered:  # The loop has dealt with it.
        return None
    epoch = EPOCH.search(line)
    bar = TQDM.match(line)
    if bar and loss is None and not TRAINING_TITLE.match(bar["title"]):
        return None
    step, total = _step(line, bar, epoch, has_loss=loss is not None)
    is_whole_epoch = epoch and not epoch["fraction"]
    if loss is None and step is None and not is_whole_epoch:
        return None
    rate = RATE.search(line)
    return Reading(
        step=step,
        total=total,
        epoch=int(epoch["epoch"]) if epoch and is_whole_epoch else None,
        epochs=_count(epoch["total"]) if epoch else None,
        loss=loss,
        lr=_number(rate["lr"]) if rate else None,
        is_bar=bool(bar),
    )


def _loss(line: str) -> float | None:
    """Takes the training loss: the one that is called just that, or else the first."""
    found = [each for each in LOSS.finditer(line) if not NO_TRAINING_LOSS.search(each["name"])]
    found.sort(key=lambda each: not MAIN_LOSS.search(each["name"]))
    return float(found[0]["loss"]) if found else None


def _step(
    line: str, bar: re.Match[str] | None, epoch: re.Match[str] | None, *, has_loss: bool
) -> tuple[int | None, int | None]:
    """Returns the step and the number of steps. A count of batches gives way to one of steps."""
    rest = line.replace(epoch[0], " ", 1) if epoch else line
    named = [each for each in STEP.finditer(rest) if has_loss or each["name"].lower().startswith(("step", "iter"))]
    named.sort(key=lambda each: each["name"].lower().startswith("batch"))
    if named:
        return _count(named[0]["step"]), _count(named[0]["total"])
    if bar:
        return _count(bar["step"] or bar["count"]), _count(bar["total"])
    fraction = FRACTION.search(rest) if has_loss else None
    return (_count(fraction["step"]), _count(fraction["total"])) if fraction else (None, None)


def _count(text: str | None) -> int | None:
    digits = (text or "").replace(",", "").strip()
    return int(digits) if digits.isdecimal() else None


def _number(text: str | None) -> float | None:
    try:
        return float((text or "").rstrip(",;|)]}"))
    except ValueError:
        return None
