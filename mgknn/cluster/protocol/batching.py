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
from mgknn.cluster.protocol.messages import Attempt, Batch
from mgknn.errors import ClusterError

#: Beyond these, callers are told to come back.
MOST_REQUESTS = 2048
MOST_BYTES = 2**30
#: Queries in one joint batch: what one pass over the rows serves on a GPU.
MOST_JOINED = 256
_NOT_TAKEN_ON = (Kind.SILENT, Kind.UNREACHABLE, Kind.REROUTED, Kind.RENAMED)


@dataclass
class _Joint:
    """A joint batch. It owns its callers' queries, and the task that answers them all."""

    parts: list[Array] = field(default_factory=list)
    size: int = 0
    callers: int = 0
    task: asyncio.Future[Any] = field(init=False)


class Batcher:
    """Owns the joint batches, and the count of requests taken on.

    No query waits for company: a batch gathers only while the one before it runs.
    """

    def __init__(self, run: Callable[[Batch, Attempt], Coroutine[Any, Any, Any]]) -> None:
        self._run = run
        self._requests = self._bytes = 0
        self._gathering: dict[Hashable, _Joint] = {}
        self._latest: dict[Hashable, asyncio.Future[Any]] = {}

    @contextmanager
    def admitting(self, batch: Batch) -> Iterator[None]:
        size = batch.nbytes
        if self._requests >= MOST_REQUESTS or (self._bytes >= MOST_BYTES and not batch.joinable):
            raise Fault(Kind.BUSY)
        self._requests, self._bytes = self._requests + 1, self._bytes + size
        try:
            yield
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - size

    async def join(self, batch: Batch, attempt: Attempt) -> Any:
        queries: Array = batch.queries
        route = tuple(attempt.shards_of.items()), batch.route, batch.epoch, batch.scope
        key: Any = batch.spec.id, batch.query_type, batch.limits, queries.dtype, route
        if key not in self._latest:
            return await self._alone(key, batch, attempt)
        joint = self._gathering.get(key)
        if joint is None or joint.size + len(queries) > MOST_JOINED:
            joint = self._open(key, batch, attempt)
        mine = slice(joint.size, joint.size + len(queries))
        # A caller who gives up may write to its array before the batch leaves.
        joint.parts.append(queries.copy())
        joint.size, joint.callers = mine.stop, joint.callers + 1
        try:
            await asyncio.wait([joint.task])
            return joint.task.result().map(lambda array: array[mine].copy())
        except Fault as fault:
            if fault.kind is Kind.RAISED and len(joint.parts) > 1:
                raise replace(fault, kind=Kind.SHARED) from None
            raise
        finally:
            joint.callers -= 1
            if not joint.callers:
                self._close(key, joint)
                abandon(joint.task)

    async def _alone(self, key: Hashable, batch: Batch, attempt: Attempt) -> Any:
        """With no batch before it, it needs no copy and no task. Others gather behind it."""
        ended = self._latest[key] = asyncio.get_running_loop().create_future()
        try:
            return await self._run(batch, attempt)
        except Exception as error:
            ended.set_exception(error)
            raise
        finally:
            abandon(ended)
            if self._latest.get(key) is ended:
                del self._latest[key]

    def _open(self, key: Hashable, batch: Batch, attempt: Attempt) -> _Joint:
        joint, before = _Joint(), self._latest.get(key)

        async def run() -> Any:
            if before is not None:
                await asyncio.wait([before])
                _follow(None if before.cancelled() else before.exception())
            self._close(key, joint)
            return await self._run(batch.of(np.concatenate(joint.parts)), attempt)

        def finished(task: asyncio.Future[Any]) -> None:
            self._close(key, joint)
            if self._latest.get(key) is task:
                del self._latest[key]

        self._gathering[key] = joint
        joint.task = self._latest[key] = asyncio.ensure_future(run())
        joint.task.add_done_callback(finished)
        return joint

    def _close(self, key: Hashable, joint: _Joint) -> None:
        if self._gathering.get(key) is joint:
            del self._gathering[key]


def _follow(failure: BaseException | None) -> None:
    """What held up the batch before, on the same route, would hold this one up all over again."""
    if isinstance(failure, Fault):
        # Once a worker has taken queries on, they may be the cause, and the next are not to blame.
        raise failure if failure.kind in _NOT_TAKEN_ON else Fault(Kind.BUSY)
    if isinstance(failure, ClusterError):
        raise failure
