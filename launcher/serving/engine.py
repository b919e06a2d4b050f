"""Runs the model for the server: one answer at a time, in a thread of its own."""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from ftlaunch.compute.sampling import Sampling
from ftlaunch.inference.answers import generate_ids
from ftlaunch.inference.models import TrainedRun


class _Abandoned(Exception):
    """Ends the generation of an answer that nobody reads any more."""


class _Streamer:
    """Takes tokens from transformers' `generate`, which first passes the prompt."""

    def __init__(self, deliver: Callable[[int], object], abandoned: threading.Event) -> None:
        self._deliver = deliver
        self._abandoned = abandoned
        self._has_seen_prompt = False

    def put(self, tokens: torch.Tensor) -> None:
        if self._abandoned.is_set():
            raise _Abandoned
        if self._has_seen_prompt:
            self._deliver(int(tokens.item()))
        self._has_seen_prompt = True

    def end(self) -> None:
        pass


class Engine:
    """Holds the tuned model."""

    def __init__(self, trained: TrainedRun) -> None:
        self._record = trained.record
        self._model = trained.load("tuned")
        self._thread = ThreadPoolExecutor(max_workers=1)

    async def tokens(self, prompt: list[int], sampling: Sampling, seed: int | None) -> AsyncGenerator[int]:
        """Yields an answer's tokens. Closing the generator frees the model for the next request."""
        loop = asyncio.get_running_loop()
        queue: asyncio.Queue[int | None] = asyncio.Queue()
        abandoned = threading.Event()
        streamer = _Streamer(lambda token: loop.call_soon_threadsafe(queue.put_nowait, token), abandoned)
        job = loop.run_in_executor(self._thread, self._generate, prompt, sampling, seed, streamer)
        job.add_done_callback(lambda _: queue.put_nowait(None))
        try:
            while (token := await queue.get()) is not None:
                yield token
            await job
        finally:
            abandoned.set()

    def _generate(self, prompt: list[int], sampling: Sampling, seed: int | None, streamer: _Streamer) -> None:
        torch.manual_seed(torch.seed() if seed is None else seed)
        with suppress(_Abandoned):
            generate_ids(self._model, self._record, [prompt], sampling, streamer)
