"""How far a long job has come: a bar on a terminal, and elsewhere a line now and then."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from ftlaunch.common.terminal import duration, err, say

SECONDS_BETWEEN_LINES = 30
Advance = Callable[[int], None]


@contextmanager
def progress(what: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Yields a function that takes the number of items that have just been finished."""
    if err.is_terminal:
        columns = (TextColumn(what, markup=False), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
        with Progress(*columns, console=err, transient=True, speed_estimate_period=300) as bar:
            task = bar.add_task(what, total=total, completed=done)
            yield lambda count: bar.advance(task, count)
        return
    say(f"{what} ...", console=err)
    started = printed = time.monotonic()
    reached = done

    def advance(count: int) -> None:
        nonlocal reached, printed
        reached = reached + count
        now = time.monotonic()
        if now - printed >= SECONDS_BETWEEN_LINES and done < reached < total:
            left = (now - started) * (total - reached) / (reached - done)
            printed = now
            say(f"{what} {reached:,}/{total:,}  {duration(left)} left", console=err)

    yield advance
