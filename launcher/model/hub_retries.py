"""Waits out a hub that is busy or briefly down. Its client does so for files, but not for what it asks first."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

T = TypeVar("T")
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
PAUSES = (1, 2, 4, 8, 16)
LONGEST_PAUSE = 60


def response_behind(problem: BaseException | None) -> Any:
    """Finds the hub's answer, which its client may have wrapped in an error about the cache."""
    while problem and getattr(problem, "response", None) is None:
        problem = problem.__cause__
    return getattr(problem, "response", None)


def status_behind(problem: BaseException) -> int | None:
    return getattr(response_behind(problem), "status_code", None)


def is_unreachable(problem: BaseException) -> bool:
    return isinstance(problem, OfflineModeIsEnabled | httpx.ConnectError | httpx.TimeoutException)


def with_retries(request: Callable[[], T]) -> T:
    for pause in PAUSES:
        try:
            return request()
        except Exception as problem:
            if status_behind(problem) not in BUSY_STATUSES:
                raise
            asked = response_behind(problem).headers.get("Retry-After", "")
        time.sleep(min(int(asked), LONGEST_PAUSE) if asked.isdigit() else pause)
    return request()
