"""Spreads the work on rows over this machine's cores, in order and in bounded memory."""

import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from ftlaunch.common.cgroup import find_cgroup
from ftlaunch.common.system import die_with
from ftlaunch.findings import refuse

Item = TypeVar("Item")
Result = TypeVar("Result")

ALONE_SECONDS = 0.1
"""Work that is done by then does not repay starting processes."""
MOST_WORKERS = 16
"""One process reads the rows, and cannot feed more."""
# The tokenizer needs about a hundred bytes for each character that it holds.
BATCH_BYTES = 60_000
_work: Callable[[list[Any]], Any]


def worker_count() -> int:
    # Elsewhere forking is missing or unsafe, and each new process would import torch again.
    if sys.platform != "linux":
        return 1
    quota = find_cgroup("cpu").cpu_quota() or MOST_WORKERS
    return max(1, int(min(len(os.sched_getaffinity(0)), quota, MOST_WORKERS)))


def in_batches(work: Callable[[list[Item]], Result], items: Iterable[Item], most: int = 0) -> Iterator[Result]:
    """Yields what `work` returns for each batch of `items`. It may run in forks, so what it changes is lost.

    `most` limits the items in a batch, where small items give large results.
    """
    batches = _batches(items, most)
    workers = worker_count()
    start = time.monotonic()
    for batch in batches:
        yield work(list(map(pickle.loads, batch)))
        if workers > 1 and time.monotonic() - start > ALONE_SECONDS:
            break
    pending: deque[Future[Result]] = deque()
    pool = None
    try:
        for batch in batches:
            pool = pool or ProcessPoolExecutor(
                workers, multiprocessing.get_context("fork"), _start, (work, os.getpid())
            )
            pending.append(pool.submit(_run, batch))
            if len(pending) > 3 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool:
        fix = "give it more memory, or fewer cores with `taskset`"
        raise refuse("host_out_of_memory", "a process that prepares the data was killed", fix) from None
    finally:
        if pool:
            pool.shutdown(cancel_futures=True)


def _batches(items: Iterable[Any], most: int) -> Iterator[list[bytes]]:
    batch = []
    size = 0
    for item in items:
        batch.append(packed := pickle.dumps(item))
        if (size := size + len(packed)) > BATCH_BYTES or len(batch) == most:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _start(work: Callable[[list[Any]], Any], parent: int) -> None:
    global _work
    _work = work
    die_with(parent)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The parent's threads do not exist here.
    gc.freeze()  # Collecting the parent's objects would copy their pages.
    gc.set_threshold(100_000)  # A batch's objects all live until it is done, so collecting sooner finds nothing.


def _run(batch: list[bytes]) -> Any:
    return _work(list(map(pickle.loads, batch)))
