"""The geometry of curves over steps. `chart.svg.jinja` draws it."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ftlaunch.report.curves import Points
from ftlaunch.run.history import History

Point = tuple[float, float]
LEFT = 56
RIGHT = 14
TOP = 12
BOTTOM = 30
WIDE = (960, 240)
NARROW = (380, 220)
SMALL = (420, 160)
MOST_POINTS = 300
MOST_MARKS = 100
SMOOTH_FROM = 60


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Line:
    points: str
    raw: str
    """SVG points behind the line: each step or, in a long run, the extremes of each stretch. May be empty."""
    held_out: list[Mark]


@dataclass(frozen=True, kw_only=True)
class Chart:
    title: str
    caption: str
    width: int
    height: int
    lines: list[Line]
    x_ticks: list[Mark]
    y_ticks: list[Mark]
    checkpoints: list[Mark] = field(default_factory=list)
    failures: list[Mark] = field(default_factory=list)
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
    reach = len(means) // SMOOTH_FROM
    last = len(means) - 1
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
    if 0 < abs(value) < 0.01:
        mantissa, power = f"{value:.1e}".split("e")
        return f"{float(mantissa):g}e{int(power)}"
    return f"{value / 1e3:.4g}k" if 1e4 <= abs(value) < 1e6 else f"{value:.4g}"


def chart(
    title: str, caption: str, points: Points, held_out: Sequence[Point], history: History, *, wide: bool
) -> list[Chart]:
    """One run's curve. A wide chart comes with a second form, for narrow screens."""
    return [
        _chart(title, caption, [points], [held_out], history, size) for size in ((WIDE, NARROW) if wide else [SMALL])
    ]


def overlaid(
    title: str, caption: str, curves: list[Points], held_out: Sequence[Sequence[Point]], *, wide: bool
) -> list[Chart]:
    """A line for each run."""
    marks = held_out or [[] for _ in curves]
    return [_chart(title, caption, curves, marks, History(), size) for size in ((WIDE, NARROW) if wide else [SMALL])]


def _chart(
    title: str,
    caption: str,
    curves: list[Points],
    held_out: Sequence[Sequence[Point]],
    history: History,
    size: tuple[int, int],
) -> Chart:
    (width, height) = size
    is_small = size == SMALL
    lines = [_smoothed(points) if len(points) >= SMOOTH_FROM else points.tolist() for points in curves]
    # Several runs' noise would hide their lines.
    outlines = [extremes(points) if len(curves) == 1 and len(points) >= SMOOTH_FROM else [] for points in curves]
    values = [value for some in (*lines, *outlines, *held_out) for _, value in some]
    ends = [*(points[-1, 0] for points in curves if len(points)), *(step for some in held_out for step, _ in some)]
    last = int(max(1, *ends, *(each["step"] for each in history.failures)))
    # The small ones start at zero, so that noise does not look like a trend.
    levels = ticks(0 if is_small else min(values), max(values), 3 if is_small else 6)
    x = _scale(0, last, LEFT, width - RIGHT)
    y = _scale(levels[0], levels[-1], height - BOTTOM, TOP)

    def path(some: Sequence[Point]) -> str:
        return " ".join(f"{x(step)},{y(value)}" for step, value in (list(some) * 2 if len(some) == 1 else some))

    def dots(some: Sequence[Point]) -> list[Mark]:
        return _thinned([Mark(x(step), y(value), f"held out, step {step:,}: {value:.4g}") for step, value in some])

    saved = [] if is_small else sorted(step for step in history.checkpoints if step <= last)
    steps = ticks(0, last, 10 if size == WIDE else 5, least=1)
    return Chart(
        title=title,
        caption=caption,
        width=width,
        height=height,
        lines=[
            Line(path(line), path(raw), dots(some)) for line, raw, some in zip(lines, outlines, held_out, strict=True)
        ],
        checkpoints=_thinned([Mark(x(step), 0, f"checkpoint, step {step:,}") for step in saved]),
        failures=_thinned([Mark(x(f["step"]), 0, f"{f['cause']}, step {f['step']:,}") for f in history.failures]),
        x_ticks=[Mark(x(step), 0, _short(step)) for step in steps if step <= last],
        y_ticks=[Mark(0, y(level), _short(level)) for level in levels],
    )


def rate_chart(losses: Sequence[Point], chosen: float | None) -> list[Chart]:
    """Draws the trials' losses over the logarithm of their learning rates, with a mark at the chosen one."""
    width, height = SMALL
    rates = [rate for rate, _ in losses] + ([chosen] if chosen else [])
    levels = ticks(min(loss for _, loss in losses), max(loss for _, loss in losses), 3)
    x = _scale(math.log(min(rates) / 1.5), math.log(max(rates) * 1.5), LEFT, width - RIGHT)
    y = _scale(levels[0], levels[-1], height - BOTTOM, TOP)
    dots = [Mark(x(math.log(rate)), y(loss), f"lr {rate:.2g}: {loss:.4g}") for rate, loss in sorted(losses)]
    return [
        Chart(
            title="Search for the learning rate",
            caption="the trials' losses" + (f"; the run takes {chosen:g}" if chosen else ""),
            width=width,
            height=height,
            lines=[Line(" ".join(f"{dot.x},{dot.y}" for dot in dots), "", dots)],
            checkpoints=[Mark(x(math.log(chosen)), 0, f"chosen: {chosen:g}")] if chosen else [],
            x_ticks=[Mark(x(math.log(rate)), 0, _short(rate)) for rate, _ in losses],
            y_ticks=[Mark(0, y(level), _short(level)) for level in levels],
        )
    ]
