"""Waiting, from a caller's thread, for work on Dask's event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterable
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager, suppress
from queue import Empty, SimpleQueue
from typing import Any, Generic, Protocol, Self, TypeVar

from mgknn.cluster.protocol import dask_internals
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError

K = TypeVar("K")
T = TypeVar("T")


class Caller(Protocol):
    """What this needs of a `Link`."""

    node: Any

    def check_running(self) -> None: ...

    def waiting(self) -> AbstractContextManager[None]: ...


class Pending(Generic[K, T]):
    """Owns the work that one thread has started on a link's event loop. Leaving drops it."""

    def __init__(self, link: Caller, deadline: Deadline) -> None:
        self._link, self._deadline = link, deadline
        self._labels: dict[Future[T], K] = {}
        self._done: SimpleQueue[Future[T]] = SimpleQueue()

    @property
    def labels(self) -> Iterable[K]:
        return self._labels.values()

    def start(self, label: K, work: Coroutine[Any, Any, T]) -> None:
        node = self._link.node
        try:
            self._link.check_running()
            if dask_internals.on_loop_of(node):
                raise ClusterError(
                    "This call would wait for Dask's event loop while it blocks that loop. Make it "
                    "from another thread, or from a task."
                )
            self._deadline.step()
            future = asyncio.run_coroutine_threadsafe(work, dask_internals.event_loop(node))
        except BaseException:
            work.close()
            raise
        self._labels[future] = label
        future.add_done_callback(self._done.put)

    @property
    def any_finished(self) -> bool:
        return not self._done.empty()

    def finished(self) -> tuple[K, T]:
        """Wait for the next to end, and give its label and its result."""
        with self._link.waiting():
            while True:
                try:
                    future = self._done.get(timeout=0.02)
                    return self._labels.pop(future), future.result()
                except Empty:
                    pass
                except CancelledError as error:
                    cause = str(error) or "Dask is shutting down."
                    raise ClusterError(f"The call was cancelled: {cause}") from None
                self._deadline.step()
                self._link.check_running()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with suppress(RuntimeError):  # The loop has been closed.
            for future in self._labels:
                future.cancel()
