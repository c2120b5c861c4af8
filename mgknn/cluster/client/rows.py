"""An index's rows on workers, as a caller sees them: searched, read and stored."""

from __future__ import annotations

import asyncio
import secrets
import threading
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, TypeVar

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster.client import connect
from mgknn.cluster.client.claim import Claim
from mgknn.cluster.client.dispatch import Call, Dispatcher
from mgknn.cluster.client.link import Link, current_limits
from mgknn.cluster.client.router import Router, Routing
from mgknn.cluster.protocol import calls, messages, shard_file
from mgknn.cluster.protocol.catalog_keys import lease_key
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.logs import Scope
from mgknn.cluster.protocol.messages import Attempt, Batch, Route
from mgknn.cluster.protocol.spec import Spec
from mgknn.deadline import Deadline
from mgknn.search.block import Block
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F
from mgknn.settings import Limits

T = TypeVar("T")

#: Shards, or pieces of them, that are read or stored at once.
_IN_FLIGHT = 4


@dataclass(eq=False, repr=False)
class RemoteRows:
    """Owns a `Dispatcher` for each client or worker that it is used from. Copies share them.

    It pickles as a reference, which finds the cluster again from within a task.
    """

    spec: Spec
    scheduler: str
    limits: Limits
    #: Within tasks: what tells their graph from others, so that its blocks count as one caller.
    graph: str = ""
    link: Link | None = None
    claim: Claim | None = None
    _dispatchers: dict[Any, Dispatcher] = field(default_factory=dict)
    _turn: threading.Lock = field(default_factory=threading.Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        limits = current_limits() if self.link else self.limits
        return _in_task, (self.spec, self.scheduler, limits)

    def __dask_tokenize__(self) -> str:
        return self.spec.id

    @property
    def lease(self) -> str:
        return lease_key(self.spec.id)

    def _dispatcher(self, deadline: Deadline) -> Dispatcher:
        # Workers that share a process can share this object too.
        node = self.link.node if self.link else connect.in_task(self.scheduler, deadline)
        if (known := self._dispatchers.get(node)) is None:
            router = Router(self.link or Link(node, self.limits), self.spec)
            known = self._dispatchers.setdefault(node, Dispatcher(router))
        return known

    def forget_route(self) -> None:
        for dispatcher in list(self._dispatchers.values()):
            dispatcher.router.forget()

    def search(
        self,
        queries: Array,
        query_type: QueryType[F],
        deadline: Deadline,
        refuse: Callable[[], None] | None = None,
        scope: Scope | None = None,
    ) -> F:
        found: F = self._search(to_host(queries), query_type, False, deadline, refuse, scope)
        return found.like(queries)

    def search_rows(
        self, rows: range, k: int, leave_out: bool, model: Array, deadline: Deadline
    ) -> Neighbors:
        """The workers read the queries for themselves. The result is on the host."""
        found: Neighbors = self._search(rows, Nearest(k + leave_out), leave_out, deadline, None)
        return found

    def _search(
        self,
        queries: Array | range,
        query_type: QueryType[Any],
        leave_out: bool,
        deadline: Deadline,
        refuse: Callable[[], None] | None,
        scope: Scope | None = None,
    ) -> Any:
        dispatcher = self._dispatcher(deadline)
        limits = dispatcher.router.link.refresh()
        caller, small = self.graph or secrets.token_hex(8), len(queries) <= messages.SMALL
        whole = Batch(
            self.spec,
            queries,
            query_type,
            limits,
            caller,
            small,
            leave_out=leave_out,
            first=True,
            scope=scope,
        )
        with dispatcher.router.link.counting_timeouts(
            scope.index if scope else self.spec.id, deadline
        ):
            found = dispatcher.search(Call(whole, self._turn, self.claim, refuse), deadline)
        # Arrays that come straight out of a message can be unaligned or read-only.
        return found.map(lambda a: a if a.flags.behaved else np.array(a))

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        step, pieces = max(1, messages.MESSAGE_BYTES // self.spec.row_bytes), []
        for shard, rows in self.spec.overlaps(range(start, stop)):
            for at in range(rows.start, rows.stop, step):
                piece = partial(self._read, slice(at, min(at + step, rows.stop)))
                pieces.append((shard, piece))
        return Block.concatenate(self.for_each("read", pieces, deadline))

    async def _read(self, rows: slice, shard: int, call: Callable[..., Awaitable[Block]]) -> Block:
        return await call("read", self.spec, shard, rows)

    def store(self, blocks: dict[int, Block], deadline: Deadline) -> None:
        """Put one copy of each shard on a worker. The catalog makes the others."""

        async def send(shard: int, call: Callable[..., Awaitable[None]]) -> None:
            pieces, transfer = shard_file.pieces(blocks[shard]), uuid.uuid4().hex
            piece = await asyncio.to_thread(next, pieces, None)
            while piece is not None:
                # The next piece is summed while this one travels.
                writing = call("write", self.spec, shard, transfer, piece)
                _, piece = await calls.together([writing, asyncio.to_thread(next, pieces, None)])

        self.for_each("store", [(shard, send) for shard in blocks], deadline)
        self.forget_route()

    def for_each(
        self,
        phase: str,
        work: Sequence[tuple[int, Callable[..., Awaitable[T]]]],
        deadline: Deadline,
        in_flight: int = _IN_FLIGHT,
    ) -> list[T]:
        """``function(shard, call)`` for each pair. ``call`` reaches a worker for that shard."""
        router, waiting = self._dispatcher(deadline).router, enumerate(work)
        link, results = router.link, dict[int, T]()
        limits = link.refresh()

        async def once(
            shard: int, function: Callable[..., Awaitable[T]], at: Attempt, route: Route, _: object
        ) -> T:
            (worker,), outdated = at.shards_of, partial(router.has_dropped, route.version)
            try:
                return await function(
                    shard, partial(link.call_worker, worker, at, outdated=outdated)
                )
            except Fault as fault:
                raise fault.located(worker, phase, (shard,)) from None

        async def drain() -> None:
            for number, (shard, function) in waiting:
                routing = Routing([shard], limits, storing=phase == "store")
                results[number] = await router.retrying(routing, partial(once, shard, function))
                deadline.progress(len(results), len(work))

        link.run(calls.together(drain() for _ in work[:in_flight]), deadline)
        return [results[number] for number in range(len(work))]


def _in_task(spec: Spec, scheduler: str, limits: Limits) -> RemoteRows:
    """A worker unpickles the rows once for each graph."""
    graph, shared = secrets.token_hex(8), _shared_by_graphs(spec.id, limits)
    return RemoteRows(spec, scheduler, limits, graph, _dispatchers=shared)


@lru_cache(maxsize=16)
def _shared_by_graphs(index: str, limits: Limits) -> dict[Any, Dispatcher]:
    """So that a graph finds the route that the one before it fetched."""
    return {}
