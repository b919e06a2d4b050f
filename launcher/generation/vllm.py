"""The generator that asks a vLLM server, and asks again whatever a dead or stuck one has left unanswered."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, replace

from filelock import FileLock

from ftlaunch.common.terminal import duration
from ftlaunch.failures.causes import CAUSES
from ftlaunch.findings import refuse
from ftlaunch.generation.engine_link import EngineLink
from ftlaunch.generation.generator import Answer, Completion, Generator, Request, Sampling, Session, room_after
from ftlaunch.generation.vllm_api import Unavailable, VllmApi, Weights
from ftlaunch.model.shape import ModelShape
from ftlaunch.model.vocabulary import Vocabulary

MOST_REQUESTS = 256
POLL_SECONDS = 0.01
RETRY_SECONDS = 0.5
CHECK_SECONDS = 1.0
MOST_ERRORS = 10
"""Rounds of failed requests in a row, from a server that the supervisor finds nothing wrong with."""


@dataclass(frozen=True, kw_only=True)
class Server:
    """Where vLLM is, and how long to wait for it."""

    link: EngineLink
    url: str | None
    """Of a server that the user runs. The link then only keeps its workers from loading weights at the same time."""
    stuck_seconds: float
    outage_seconds: float
    on_pause: Callable[[], object]
    """Is called while the server is away. It may raise, to give up."""
    on_trouble: Callable[[str], object]

    def current_url(self) -> str | None:
        """Returns the address, or None while the server starts. Refuses once the supervisor has given up on it."""
        state = self.link.read()
        if state.failure and not self.url:
            raise refuse("engine", state.failure, CAUSES["engine"].fix)
        return self.url or state.url


class VllmGenerator(Generator):
    """Samples with vLLM.

    Attributes:
        weights: What the next session samples from.
    """

    weights: Weights

    def __init__(self, server: Server, shape: ModelShape, vocabulary: Vocabulary) -> None:
        """`shape.max_positions` must be the longest sequence that the server takes."""
        self.server = server
        self.shape = shape
        self.vocabulary = vocabulary

    @contextmanager
    def session(self) -> Iterator[Session]:
        threads = ThreadPoolExecutor(MOST_REQUESTS, "vllm")
        try:
            yield _Session(self, threads)
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


class _Session:
    def __init__(self, generator: VllmGenerator, threads: ThreadPoolExecutor) -> None:
        self._generator = generator
        self._server = generator.server
        self._threads = threads
        self._api: VllmApi | None = None
        self._loading: Future[None] | None = None
        self._waiting: list[Answer] = []
        self._asked: dict[Future[Completion], Answer] = {}
        self._errors = 0
        self._resume_at = 0.0
        self._checked_at = self._progressed_at = self._answered_at = time.monotonic()
        self._tokens_done: float | None = None

    def submit(self, request: Request, sampling: Sampling) -> Answer:
        answer = Answer(request, sampling, room_after(request.prompt, sampling, self._generator.shape))
        self._waiting.append(answer)
        return answer

    def step(self) -> list[Answer]:
        if not (self._waiting or self._asked):
            self._progressed_at = self._answered_at = time.monotonic()
            return []
        try:
            api = self._connect()
            if api is None:
                self._server.on_pause()
                time.sleep(POLL_SECONDS)
                return []
            return self._collect(api)
        except Unavailable as problem:
            self._start_over(str(problem))
            return []

    def _connect(self) -> VllmApi | None:
        """Returns the server once it has the weights."""
        if self._api is None:
            url = self._server.current_url() if time.monotonic() >= self._resume_at else None
            if url is None:
                return None
            self._api = VllmApi(url)
            self._loading = self._threads.submit(self._load, self._api)
        if self._loading:
            if not wait([self._loading], POLL_SECONDS).done:
                return None
            self._loading.result()
            self._loading = None
            self._progressed_at = time.monotonic()
        return self._api

    def _load(self, api: VllmApi) -> None:
        """Loads the weights, unless another worker has. A server that the user runs may have been restarted unseen."""
        weights = self._generator.weights
        link = self._server.link
        with FileLock(link.file("lock")):
            if weights.is_adapter or not link.has_loaded(api.url, weights.name) or (self._errors and self._server.url):
                api.load(weights, self._server.stuck_seconds)
                link.note_loaded(api.url, weights.name)

    def _collect(self, api: VllmApi) -> list[Answer]:
        generator = self._generator
        for answer in self._waiting:
            sampling = replace(answer.sampling, max_new_tokens=answer.room)
            asking = self._threads.submit(
                api.complete, generator.weights, answer.request, sampling, generator.vocabulary
            )
            self._asked[asking] = answer
        self._waiting = []
        done = wait(self._asked, POLL_SECONDS, FIRST_COMPLETED).done
        answered = [future for future in done if not future.exception()]
        for future in () if answered else done:
            future.result()
        if not answered:
            self._check_progress(api)
            return []
        self._errors = 0
        self._progressed_at = self._answered_at = time.monotonic()
        for future in answered:
            self._asked[future].completion = future.result()
            self._asked[future].is_finished = True
        return [self._asked.pop(future) for future in answered]

    def _check_progress(self, api: VllmApi) -> None:
        if time.monotonic() - self._checked_at < CHECK_SECONDS:
            return
        done = api.tokens_done()
        now = self._checked_at = time.monotonic()
        if done not in (None, self._tokens_done):
            self._tokens_done = done
            self._progressed_at = now
        if now - self._progressed_at > self._server.stuck_seconds:
            self._server.link.report_stuck(api.url)
            raise Unavailable(f"it computed no token in {duration(now - self._progressed_at)}")

    def _start_over(self, problem: str) -> None:
        """Takes back the open requests, to make them again of the next server that has the weights."""
        server = self._server
        self._errors += 1
        if server.url and self._errors == 1:
            server.on_trouble(f"vLLM at {server.url} is unavailable ({problem}); waiting for it")
        if server.url and time.monotonic() - self._answered_at > server.outage_seconds:
            raise refuse("engine", f"vLLM at {server.url} stays unavailable: {problem}", CAUSES["engine"].fix)
        if self._api and not server.url and self._errors % MOST_ERRORS == 0:
            server.link.report_stuck(self._api.url)
        self._waiting += self._asked.values()
        self._asked = {}
        self._api = None
        self._loading = None
        self._resume_at = time.monotonic() + RETRY_SECONDS
