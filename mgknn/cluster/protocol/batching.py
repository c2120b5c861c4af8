"""A queue, at a caller or a coordinator, in which small queries that meet become one batch."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.cluster.protocol.calls import abandon
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Attempt, Query
from mgknn.errors import ClusterError

#: Beyond these, callers are told to come back.
MOST_REQUESTS = 2048
MOST_BYTES = 2**30
#: Queries in one joint batch: what one pass over the rows serves on a GPU.
MOST_JOINED = 256


@dataclass
class _Batch:
    parts: list[Array] = field(default_factory=list)
    size: int = 0
    callers: int = 0
    task: asyncio.Future[Any] = field(init=False)


class Batcher:
    """No query waits for company: a batch gathers only while the one before it runs."""

    def __init__(self, run: Callable[[Query, Attempt], Coroutine[Any, Any, Any]]) -> None:
        self._run = run
        self._requests = self._bytes = 0
        self._gathering: dict[Hashable, _Batch] = {}
        self._latest: dict[Hashable, asyncio.Future[Any]] = {}

    @contextmanager
    def admitting(self, query: Query) -> Iterator[None]:
        size = query.queries.nbytes + len(query.queries) * query.reply_bytes
        if self._requests >= MOST_REQUESTS or self._bytes >= MOST_BYTES:
            raise Fault(Kind.BUSY)
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            yield
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    async def join(self, query: Query, attempt: Attempt) -> Any:
        route = tuple(attempt.shards_of.items())
        key: Any = query.spec.id, query.goal, query.limits, query.queries.dtype, route
        batch = self._gathering.get(key)
        if batch is None or batch.size + len(query.queries) > MOST_JOINED:
            batch = self._open(key, query, attempt)
        mine = slice(batch.size, batch.size + len(query.queries))
        # A caller who gives up may write to its array before the batch leaves.
        batch.parts.append(query.queries.copy())
        batch.size, batch.callers = mine.stop, batch.callers + 1
        try:
            await asyncio.wait([batch.task])
            return batch.task.result().map(lambda array: array[mine].copy())
        except Fault as fault:
            if fault.kind is Kind.RAISED and len(batch.parts) > 1:
                raise replace(fault, kind=Kind.SHARED) from None
            raise
        finally:
            batch.callers -= 1
            if not batch.callers:
                self._close(key, batch)
                abandon(batch.task)

    def _open(self, key: Hashable, query: Query, attempt: Attempt) -> _Batch:
        batch, before = _Batch(), self._latest.get(key)

        async def run() -> Any:
            if before is not None:
                await asyncio.wait([before])
                _follow(None if before.cancelled() else before.exception())
            self._close(key, batch)
            return await self._run(query.of(np.concatenate(batch.parts)), attempt)

        def finished(task: asyncio.Future[Any]) -> None:
            self._close(key, batch)
            if self._latest.get(key) is task:
                del self._latest[key]

        self._gathering[key] = batch
        batch.task = self._latest[key] = asyncio.ensure_future(run())
        batch.task.add_done_callback(finished)
        return batch

    def _close(self, key: Hashable, batch: _Batch) -> None:
        if self._gathering.get(key) is batch:
            del self._gathering[key]


def _follow(failure: BaseException | None) -> None:
    """What held up the batch before, on the same route, would hold this one up all over again."""
    if isinstance(failure, Fault):
        # Once a worker has taken queries on, they may be the cause, and the next are not to blame.
        raise failure if failure.kind in (Kind.SILENT, Kind.UNREACHABLE) else Fault(Kind.BUSY)
    if isinstance(failure, ClusterError):
        raise failure
