"""Runs the model for the server, in a thread of its own. All clients' answers grow together."""

import asyncio
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import NamedTuple

from ftlaunch.generation.generator import Answer, Generator, Request, Sampling, Session


class Token(NamedTuple):
    id: int
    log_prob: float
    likeliest: dict[int, float]
    """The log-probabilities of the likeliest tokens at its place, if they were asked for."""


Delivery = Token | Exception | None
"""None follows the last token."""


@dataclass(eq=False)
class _Order:
    request: Request
    sampling: Sampling
    deliver: Callable[[Delivery], object]
    delivered: int = 0
    is_abandoned: bool = False


class Engine:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._orders: queue.SimpleQueue[_Order] = queue.SimpleQueue()
        self._open: dict[Answer, _Order] = {}
        threading.Thread(target=self._serve, daemon=True).start()

    async def tokens(self, request: Request, sampling: Sampling) -> AsyncGenerator[Token]:
        """Yields an answer's tokens. Closing the generator frees its place in the batch."""
        arrived: asyncio.Queue[Delivery] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        order = _Order(request, sampling, lambda delivery: loop.call_soon_threadsafe(arrived.put_nowait, delivery))
        self._orders.put(order)
        try:
            while (token := await arrived.get()) is not None:
                if isinstance(token, Exception):
                    raise token
                yield token
        finally:
            order.is_abandoned = True

    def _serve(self) -> None:
        """Keeps one session open, so that a conversation's earlier turns are not computed again."""
        while True:
            try:
                with self._generator.session() as session:
                    while True:
                        self._take_orders(session)
                        for answer in session.step():
                            self._deliver(answer)
            except Exception as problem:  # The clients in the batch hear of it, and the next ones get a new session.
                while self._open:
                    _send(self._open.popitem()[1], problem)

    def _take_orders(self, session: Session) -> None:
        """Drops the answers that nobody reads any more, and submits new ones. With none left, it waits for one."""
        for answer in [answer for answer, order in self._open.items() if order.is_abandoned]:
            answer.is_finished = True
            del self._open[answer]
        while not (self._open and self._orders.empty()):
            order = self._orders.get()
            try:
                self._open[session.submit(order.request, order.sampling)] = order
            except Exception as problem:
                _send(order, problem)

    def _deliver(self, answer: Answer) -> None:
        order = self._open[answer]
        if answer.failure:  # Before its last token, after which nobody would listen.
            _send(self._open.pop(answer), answer.failure)
            return
        completion = answer.completion
        for place in range(order.delivered, len(completion.tokens)):
            likeliest = completion.top_log_probs[place] if completion.top_log_probs else {}
            _send(order, Token(completion.tokens[place], completion.log_probs[place], likeliest))
        order.delivered = len(completion.tokens)
        if answer.is_finished:
            _send(self._open.pop(answer), None)


def _send(order: _Order, delivery: Delivery) -> None:
    if not order.is_abandoned:
        order.deliver(delivery)
