"""The geometry of a curve over steps. `chart.svg.jinja` draws it."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ftlaunch.report.curves import Points
from ftlaunch.run.history import History

Point = tuple[float, float]
HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 240, 52, 14, 12, 30
MOST_POINTS = 300
MOST_MARKS = 100
SMOOTH_FROM = 60


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    caption: str
    width: int
    raw: str
    """SVG points behind the line: each step or, in a long run, the extremes of each stretch. May be empty."""
    line: str
    held_out: list[Mark]
    checkpoints: list[Mark]
    failures: list[Mark]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    height: int = HEIGHT
    left: int = LEFT
    top: int = TOP

    @property
    def right(self) -> int:
        return self.width - RIGHT

    @property
    def bottom(self) -> int:
        return self.height - BOTTOM


def ticks(low: float, high: float, count: int, least: float = 0.0) -> list[float]:
    """Round numbers that enclose the range."""
    if high - low <= abs(high) * 1e-6:
        high = low + (abs(low) / 10 or 1)
    rough = max(least, (high - low) / count, 1e-12)
    power = 10.0 ** math.floor(math.log10(rough))
    size = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    return [
        number * size
        for number in range(math.floor(low / size), max(math.ceil(high / size), math.floor(low / size) + 1) + 1)
    ]


def _stretches(points: Points) -> list[Points]:
    size = max(1, math.ceil(len(points) / MOST_POINTS))
    return [points[start : start + size] for start in range(0, len(points), size)]


def extremes(points: Points) -> list[Point]:
    """Fewer points with every spike kept."""
    kept = (each[sorted({each[:, 1].argmin(), each[:, 1].argmax()})] for each in _stretches(points))
    return [(step, value) for pair in kept for step, value in pair.tolist()]


def _smoothed(points: Points) -> list[Point]:
    means = [each.mean(axis=0).tolist() for each in _stretches(points)]
    reach, last = len(means) // SMOOTH_FROM, len(means) - 1
    # The window narrows towards both ends, so that a steep start is not flattened.
    radii = [min(reach, n, last - n) for n in range(len(means))]
    return [(means[n][0], statistics.fmean(y for _, y in means[n - r : n + r + 1])) for n, r in enumerate(radii)]


def _thinned(marks: list[Mark]) -> list[Mark]:
    return marks[:: -max(1, math.ceil(len(marks) / MOST_MARKS))][::-1]


def _scale(low: float, high: float, start: float, end: float) -> Callable[[float], float]:
    return lambda value: round(start + (value - low) / (high - low) * (end - start), 1)


def _short(value: float) -> str:
    if 1e6 <= abs(value) < 1e9:
        return f"{value / 1e6:.4g}M"
    return f"{value / 1e3:.4g}k" if 1e4 <= abs(value) < 1e6 else f"{value:.4g}"


def chart(
    title: str, caption: str, points: Points, held_out: Sequence[Point], history: History, *, wide: bool
) -> Chart:
    width = 960 if wide else 460
    outline = extremes(points)
    values = [value for _, value in (*outline, *held_out)]
    last = max(1, int(points[-1, 0]), *(step for step, _ in held_out), *(each["step"] for each in history.failures))
    # Speed and memory start at zero, so that noise does not look like a trend.
    levels = ticks(min(values) if wide else 0, max(values), 6 if wide else 4)
    x, y = _scale(0, last, LEFT, width - RIGHT), _scale(levels[0], levels[-1], HEIGHT - BOTTOM, TOP)

    def path(some: Sequence[Point]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in (list(some) * 2 if len(some) == 1 else some))

    is_smoothed = len(points) >= SMOOTH_FROM
    saved = sorted(step for step in history.checkpoints if step <= last)
    return Chart(
        title=title,
        caption=caption,
        width=width,
        raw=path(outline) if is_smoothed else "",
        line=path(_smoothed(points) if is_smoothed else points.tolist()),
        held_out=_thinned(
            [Mark(x(step), y(value), f"held out, step {step:,}: {value:.4g}") for step, value in held_out]
        ),
        checkpoints=_thinned([Mark(x(step), 0, f"checkpoint, step {step:,}") for step in saved]),
        failures=_thinned([Mark(x(f["step"]), 0, f"{f['cause']}, step {f['step']:,}") for f in history.failures]),
        x_ticks=[Mark(x(step), 0, _short(step)) for step in ticks(0, last, 10 if wide else 5, least=1) if step <= last],
        y_ticks=[Mark(0, y(level), _short(level)) for level in levels],
    )
