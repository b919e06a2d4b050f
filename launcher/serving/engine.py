"""Runs the model for the server: one answer at a time, in a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ftlaunch.generation.generator import Request
from ftlaunch.generation.sampling import Sampling
from ftlaunch.inference.models import TrainedRun


class _Abandoned(Exception):
    """Ends the generation of an answer that nobody reads any more."""


class Engine:
    """Holds the tuned model."""

    def __init__(self, trained: TrainedRun) -> None:
        self._generator = trained.generator("tuned", trained.load("tuned"))
        self._thread = ThreadPoolExecutor(max_workers=1)

    async def tokens(self, request: Request, sampling: Sampling) -> AsyncGenerator[int]:
        """Yields an answer's tokens. Closing the generator frees the model for the next request."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[int | None] = asyncio.Queue()
        abandoned = threading.Event()

        def deliver(token: int) -> None:
            if abandoned.is_set():
                raise _Abandoned
            loop.call_soon_threadsafe(queue.put_nowait, token)

        def generate() -> None:
            with suppress(_Abandoned):
                self._generator.generate([request], sampling, on_token=deliver)

        job = loop.run_in_executor(self._thread, generate)
        job.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (token := await queue.get()) is not None:
                yield token
            await job
        finally:
            abandoned.set()
