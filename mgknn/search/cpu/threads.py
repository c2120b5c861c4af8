"""Sharing a search's queries among the CPU's threads.

BLAS's own threads would share only the products, and sit idle while each block is sifted.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager
from typing import TypeVar

import numpy as np

from mgknn.arrays import Array
from mgknn.search import blas
from mgknn.search.monitor import Monitor

T = TypeVar("T")

#: The fewest queries that are worth a thread, and the most that it takes at a time.
LEAST_SHARE, MOST_SHARE = 64, 512
#: Beyond this many, they would only queue for the GIL.
_MOST_THREADS = 32


class _Helper(Monitor):
    """Only the caller's thread takes the caller's steps."""

    def __init__(self, caller: Monitor) -> None:
        self._caller, self.stopped = caller, False

    def step(self) -> None:
        if self.stopped:
            raise CancelledError

    def span(self, name: str, *, gpu: bool = False) -> AbstractContextManager[None]:
        return self._caller.span(name)


def share_out(search: Callable[[Array, Monitor], T], queries: Array, monitor: Monitor) -> list[T]:
    """Results for successive queries, from as many threads as BLAS has been allowed."""
    # A pool takes no work once the main thread has ended.
    if len(queries) < 2 * LEAST_SHARE or not threading.main_thread().is_alive():
        return [search(queries, monitor)]
    with blas.borrowed(min(len(queries) // LEAST_SHARE, _MOST_THREADS)) as threads:
        if threads == 1:
            return [search(queries, monitor)]
        shares = np.array_split(queries, threads * -(-len(queries) // (threads * MOST_SHARE)))
        # Some builds of BLAS keep a limit for each thread.
        pool = ThreadPoolExecutor(threads, "mgknn", blas.limit_to_one)
        helper = _Helper(monitor)
        try:
            results: list[T] = []
            for future in [pool.submit(search, share, helper) for share in shares]:
                while not wait([future], timeout=0.02).done:
                    monitor.step()
                results.append(future.result())
                monitor.progress(len(results), len(shares))
                monitor.step()
            return results
        finally:
            helper.stopped = True
            pool.shutdown(cancel_futures=True)
