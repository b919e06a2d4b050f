"""Waits out a hub that is busy or briefly down. Its client does so for files, but not for what it asks first."""

import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from huggingface_hub.errors import OfflineModeIsEnabled
from huggingface_hub.utils import httpx, parse_ratelimit_headers  # type: ignore[attr-defined]

T = TypeVar("T")
BUSY_STATUSES = (408, 429, 500, 502, 503, 504)
PAUSES = (1, 2, 4, 8, 16)
LONGEST_PAUSE = 301
"""The hub counts requests in windows of five minutes."""
INTERRUPTIONS = (httpx.ReadTimeout, httpx.WriteTimeout, httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)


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
    """Repeats a request that the hub was too busy for, or that timed out or was cut off."""
    for pause in PAUSES:
        try:
            return request()
        except Exception as problem:
            if status_behind(problem) in BUSY_STATUSES:
                seconds = _seconds_asked_for(response_behind(problem).headers, otherwise=pause)
            elif _was_interrupted(problem):
                seconds = pause
            else:
                raise
        time.sleep(seconds)
    return request()


def _was_interrupted(problem: BaseException | None) -> bool:
    """Whether the hub was reached, and then fell silent or hung up. A machine without a network is told at once."""
    while problem and not isinstance(problem, INTERRUPTIONS):
        problem = problem.__cause__
    return problem is not None


def _seconds_asked_for(headers: Mapping[str, str], otherwise: int) -> int:
    limit = parse_ratelimit_headers(headers)
    if limit and limit.remaining == 0:
        return min(limit.reset_in_seconds + 1, LONGEST_PAUSE)  # The header rounds down.
    asked = headers.get("Retry-After", "")
    return min(int(asked), LONGEST_PAUSE) if asked.isdigit() else otherwise
