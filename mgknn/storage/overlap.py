"""Reading, hashing and writing successive files at the same time."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from typing import TypeVar

from mgknn.search.monitor import Monitor

T = TypeVar("T")

#: Jobs under way at once. Each may hold a step's worth of rows.
THREADS = 4


def overlapped(jobs: Iterable[Callable[[], T]], monitor: Monitor) -> Iterator[T]:
    """The jobs' results, in order. An error is raised once no job runs, so none writes after it.

    Only the caller's thread takes from `jobs` and reports to `monitor`.
    """
    running: deque[Future[T]] = deque()

    def oldest() -> T:
        monitor.step()
        with monitor.slow_step():  # The file may be far away.
            wait([running[0]])
        return running.popleft().result()

    try:
        for job in jobs:
            running.append(_start(job))
            if len(running) == THREADS:
                yield oldest()
        while running:
            yield oldest()
    except GeneratorExit:  # The collector may be calling, on any thread.
        raise
    except BaseException:
        with monitor.slow_step():
            wait(running)
        raise


def _start(job: Callable[[], T]) -> Future[T]:
    """Not in a ``ThreadPoolExecutor``, which refuses work once the main thread has ended."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(job())
        except BaseException as error:
            future.set_exception(error)

    # At exit, a daemon that is inside Arrow would abort the process.
    threading.Thread(target=run, name="mgknn-storage", daemon=False).start()
    return future
