"""An index's rows on workers, as a caller sees them: requests in batches, each with its retries."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
import uuid
import zlib
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster.client import retry
from mgknn.cluster.client.link import Link, current_limits
from mgknn.cluster.client.retry import History
from mgknn.cluster.protocol import calls, messages, shard_file
from mgknn.cluster.protocol.batching import Batcher
from mgknn.cluster.protocol.faults import PAUSE, Fault, Kind
from mgknn.cluster.protocol.messages import (
    Answer,
    Attempt,
    Batch,
    Route,
    Spec,
    lease_key,
    reply_bytes,
)
from mgknn.cluster.protocol.transports import nccl_rule
from mgknn.deadline import Deadline
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import Nearest, QueryType
from mgknn.search.searcher import F
from mgknn.settings import Limits

T = TypeVar("T")

#: Most queries in one batch, and batches of one call in flight at once.
BATCH = 16384
IN_FLIGHT = 3
#: The first of several batches is smaller, since the workers are idle until it has arrived.
_FIRST_BATCH = nccl_rule.LEAST_BATCH
#: Seconds for which a route is used again, so that most queries do not involve the scheduler.
_ROUTE_LIFE = 1.0
#: And for which workers that would not form a group are not asked again.
_DECLINE_LIFE = 60.0
#: By scheduler: when, and which workers. Here, because each task gets a new `RemoteRows`.
_declined: dict[str, tuple[float, tuple[str, ...]]] = {}


class RemoteRows:
    """Pickles as a reference, which finds the cluster again from within a task."""

    def __init__(
        self, spec: Spec, scheduler: str, limits: Limits, link: Link | None = None
    ) -> None:
        self._spec, self._scheduler, self._limits, self._link = spec, scheduler, limits, link
        self.lease = lease_key(spec.id)
        self._route: tuple[float, Route] | None = None
        self._turns = itertools.count(random.SystemRandom().randrange(2**16))
        #: Joins the small queries of a client's threads, which spares each a round trip of its own.
        self._batcher = link and Batcher(partial(_send, link))

    def __reduce__(self) -> tuple[Any, ...]:
        limits = current_limits() if self._link else self._limits
        return RemoteRows, (self._spec, self._scheduler, limits)

    def _linked(self, deadline: Deadline) -> Link:
        # Not remembered: workers that share a process can share this object too.
        return self._link or Link.from_task(self._scheduler, self._limits, deadline)

    def forget_route(self) -> None:
        self._route = None

    def search(self, queries: Array, query_type: QueryType[F], deadline: Deadline) -> F:
        link, spec, host = self._linked(deadline), self._spec, to_host(queries)
        limits, each = link.refresh(), max(host[0].nbytes, reply_bytes(spec, query_type))
        size, work = max(1, min(BATCH, messages.MESSAGE_BYTES // each)), []
        first = size if len(host) <= size else min(size, _FIRST_BATCH)
        for start, stop in itertools.pairwise([0, *range(first, len(host), size), len(host)]):
            batch = Batch(spec, host[start:stop], query_type, limits)
            attempt_it = partial(self._coordinate, link, batch, iter([True]))
            work.append(
                partial(self._retrying, link, range(spec.n_shards), attempt_it, limits=limits)
            )
        found = query_type.join(link.run(_a_few_at_a_time(work, deadline), deadline))
        # Arrays that come straight out of a message can be unaligned or read-only.
        return found.map(lambda array: np.require(array, requirements=["A", "W"])).like(queries)

    async def _coordinate(
        self, link: Link, batch: Batch, is_first: Iterator[bool], attempt: Attempt
    ) -> Any:
        """One attempt at a batch. Only the first may use NCCL or device buffers."""
        if next(is_first, False):
            batch = replace(batch, first=True, members=self._group_for(link, batch, attempt))
        if batch.joinable and self._batcher:
            return await self._batcher.join(batch, attempt)
        return await _send(link, batch, attempt, None if batch.joinable else next(self._turns))

    def _group_for(self, link: Link, batch: Batch, attempt: Attempt) -> tuple[str, ...]:
        """Every healthy worker, so that all callers and indexes agree on one group and leader."""
        mode, healthy = batch.limits.exchange, self._route[1].takers[0] if self._route else ()
        members = tuple(sorted({*healthy, *attempt.shards_of}))
        when, declined = _declined.get(link.scheduler, (0.0, ()))
        if mode == "auto" and members == declined and time.monotonic() - when < _DECLINE_LIFE:
            return ()
        worth = nccl_rule.worth_asking(mode, batch.spec.device, len(batch.queries), len(members))
        return members if worth and isinstance(batch.query_type, Nearest) else ()

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        link, spec, work = self._linked(deadline), self._spec, []
        step = max(1, messages.MESSAGE_BYTES // spec.row_bytes)

        async def piece(shard: int, rows: slice, attempt: Attempt) -> Block:
            (worker,) = attempt.shards_of
            block: Block = await link.call_worker(worker, attempt, "read", spec, shard, rows)
            return block

        for shard in range(spec.n_shards):
            first, last = spec.span(shard)
            for at in range(max(start, first), min(stop, last), step):
                rows = slice(at - first, min(at + step, stop, last) - first)
                work.append(partial(self._retrying, link, [shard], partial(piece, shard, rows)))
        return Block.concatenate(link.run(_a_few_at_a_time(work, deadline), deadline))

    def store(self, blocks: dict[int, Block], deadline: Deadline) -> None:
        """Put one copy of each shard on a worker. The catalog makes the others."""
        link, spec = self._linked(deadline), self._spec

        async def send(shard: int, attempt: Attempt) -> None:
            (worker,), transfer = attempt.shards_of, uuid.uuid4().hex
            pieces = shard_file.pieces(blocks[shard])
            try:
                while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
                    await link.call_worker(worker, attempt, "write", spec, shard, transfer, piece)
            except Fault as fault:
                raise fault.located(worker, "store", (shard,)) from None

        self.forget_route()
        work = [partial(self._retrying, link, [s], partial(send, s), storing=True) for s in blocks]
        link.run(_a_few_at_a_time(work, deadline), deadline)
        self.forget_route()

    async def _retrying(
        self,
        link: Link,
        shards: Iterable[int],
        try_once: Callable[[Attempt], Awaitable[T]],
        storing: bool = False,
        limits: Limits | None = None,
    ) -> T:
        """Carries out what `retry.decide` decides."""
        history, limits, news = History(), limits or link.limits, None
        while True:
            began, cached = time.monotonic(), self._route
            if cached is None or began - cached[0] > _ROUTE_LIFE or history != History():
                cached = self._route = began, await link.call_catalog("route", self._spec.id, news)
            route, news = cached[1], None
            choices = {s: (route.takers if storing else route.holders)[s] for s in shards}
            missing = {} if storing else route.missing
            step = retry.decide(history, choices, missing, len(route.takers[0]), self._spec, limits)
            if isinstance(step, Exception):
                raise step
            if step is None:
                await asyncio.sleep(PAUSE)
                history = history.after_wait(time.monotonic() - began, limits)
                continue
            try:
                return await try_once(step)
            except Fault as fault:
                news = fault.located("")
            if news.kind is Kind.REFUSED:
                raise ValueError(f"Worker {news.worker}: {news.detail}")
            if news.kind in (Kind.UNGROUPED, Kind.SHARED, Kind.BUSY):
                # Nobody is to blame. The pause lets word of any culprit reach the catalog first.
                await asyncio.sleep(PAUSE)
                history = replace(history.after_wait(time.monotonic() - began, limits), last=news)
                news = None if news.kind is Kind.BUSY else news
                continue
            repeated = history.last == news
            await asyncio.sleep(PAUSE * repeated)
            history = history.after_fault(news, time.monotonic() - began, limits)
            news = None if repeated else news


async def _send(link: Link, batch: Batch, attempt: Attempt, turn: int | None = None) -> Any:
    """With no `turn`, to the one worker that joins all callers' small queries of the index."""
    workers = sorted(attempt.shards_of)
    turn = zlib.crc32(batch.spec.id.encode()) if turn is None else turn
    worker = batch.members[0] if batch.members else workers[turn % len(workers)]
    try:
        answer: Answer = await link.call_worker(worker, attempt, "coordinate", batch, attempt)
    except Fault as fault:
        raise fault.located(worker, "search", attempt.shards_of.get(worker, ())) from None
    if batch.members and not answer.over_nccl and batch.limits.exchange == "auto":
        _declined[link.scheduler] = time.monotonic(), batch.members
    return answer.found


async def _a_few_at_a_time(work: Sequence[Callable[[], Awaitable[T]]], monitor: Monitor) -> list[T]:
    results: dict[int, T] = {}
    waiting = enumerate(work)

    async def drain() -> None:
        for number, item in waiting:
            results[number] = await item()
            monitor.progress(len(results), len(work))

    await calls.together(drain() for _ in work[:IN_FLIGHT])
    return [results[number] for number in range(len(work))]
