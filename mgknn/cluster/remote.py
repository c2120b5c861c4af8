"""An index's rows on workers, as a caller sees them: requests in batches, each with its retries."""

from __future__ import annotations

import asyncio
import itertools
import random
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster import calls, messages, retry, spool
from mgknn.cluster.catalog import lease_key
from mgknn.cluster.coordinator import Query
from mgknn.cluster.faults import Fault, Kind
from mgknn.cluster.link import Link
from mgknn.cluster.messages import Route, Spec
from mgknn.cluster.retry import Attempt, History
from mgknn.deadline import Deadline
from mgknn.search.block import Block
from mgknn.search.goals import F, Goal
from mgknn.search.pace import Pace
from mgknn.settings import Limits

T = TypeVar("T")

#: Most queries in one batch, and batches of one call in flight at once.
BATCH = 16384
IN_FLIGHT = 3
#: Seconds for which a route is used again, so that most queries do not involve the scheduler.
_ROUTE_LIFE = 1.0


class RemoteRows:
    """Pickles as a reference, which finds the cluster again from within a task."""

    def __init__(
        self, spec: Spec, scheduler: str, limits: Limits, link: Link | None = None
    ) -> None:
        self._spec, self._scheduler, self._limits, self._link = spec, scheduler, limits, link
        self.lease = lease_key(spec.id)
        self._route: tuple[float, Route] | None = None
        self._turns = itertools.count(random.SystemRandom().randrange(2**16))

    def __reduce__(self) -> tuple[Any, ...]:
        limits = Limits.current() if self._link else self._limits
        return RemoteRows, (self._spec, self._scheduler, limits)

    def _linked(self) -> Link:
        # Not remembered: workers that share a process can share this object too.
        return self._link or Link.from_task(self._scheduler, self._limits)

    def forget_route(self) -> None:
        self._route = None

    def search(self, queries: Array, goal: Goal[F], deadline: Deadline) -> F:
        link, spec, host = self._linked(), self._spec, to_host(queries)
        reply_bytes = goal.per_query * (16 + spec.row_bytes - spec.rows.nbytes)
        size = max(1, min(BATCH, messages.MESSAGE_BYTES // max(host[0].nbytes, reply_bytes)))

        async def batch(start: int, attempt: Attempt) -> F:
            query = Query(spec, host[start : start + size], goal, link.limits)
            workers = sorted(attempt.shards_of)
            coordinator = workers[next(self._turns) % len(workers)]
            try:
                found: F = await link.tell(coordinator, attempt, "coordinate", query, attempt)
            except Fault as fault:
                raise fault.located(coordinator, "search", attempt.shards_of[coordinator]) from None
            return found

        shards, starts = range(spec.n_shards), range(0, len(host), size)
        work = [partial(self._retrying, link, shards, partial(batch, start)) for start in starts]
        found = goal.join(link.run(_a_few_at_a_time(work, deadline), deadline))
        # Arrays that come straight out of a message can be unaligned or read-only.
        return found.map(lambda array: np.require(array, requirements=["A", "W"])).like(queries)

    def read(self, start: int, stop: int, deadline: Deadline) -> Block:
        link, spec, work = self._linked(), self._spec, []
        step = max(1, messages.MESSAGE_BYTES // spec.row_bytes)

        async def piece(shard: int, rows: slice, attempt: Attempt) -> Block:
            (worker,) = attempt.shards_of
            block: Block = await link.tell(worker, attempt, "read", spec, shard, rows)
            return block

        for shard in range(spec.n_shards):
            first, last = spec.span(shard)
            for at in range(max(start, first), min(stop, last), step):
                rows = slice(at - first, min(at + step, stop, last) - first)
                work.append(partial(self._retrying, link, [shard], partial(piece, shard, rows)))
        return Block.concatenate(link.run(_a_few_at_a_time(work, deadline), deadline))

    def store(self, blocks: dict[int, Block], deadline: Deadline) -> None:
        """Put one copy of each shard on a worker. The catalog makes the others."""
        link, spec = self._linked(), self._spec

        async def send(shard: int, attempt: Attempt) -> None:
            (worker,), transfer = attempt.shards_of, uuid.uuid4().hex
            pieces = spool.pieces(blocks[shard])
            try:
                while (piece := await asyncio.to_thread(next, pieces, None)) is not None:
                    await link.tell(worker, attempt, "write", spec, shard, transfer, piece)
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
    ) -> T:
        """Carries out what `retry.decide` decides."""
        history, limits, news = History(), link.limits, None
        while True:
            began, cached = time.monotonic(), self._route
            if cached is None or began - cached[0] > _ROUTE_LIFE or history != History():
                cached = self._route = began, await link.ask("route", self._spec.id, news)
            route, news = cached[1], None
            choices = {s: (route.takers if storing else route.holders)[s] for s in shards}
            missing = {} if storing else route.missing
            step = retry.decide(history, choices, missing, any(route.takers), self._spec, limits)
            if isinstance(step, Exception):
                raise step
            if step is None:
                await asyncio.sleep(retry.PAUSE)
                history = history.after_wait(time.monotonic() - began, limits)
                continue
            try:
                return await try_once(step)
            except Fault as fault:
                news = fault.located("")
            if news.kind is Kind.REFUSED:
                raise ValueError(f"Worker {news.worker}: {news.detail}")
            repeated = history.last == news
            await asyncio.sleep(retry.PAUSE * repeated)
            history = history.after_fault(news, time.monotonic() - began, limits)
            news = None if repeated else news


async def _a_few_at_a_time(work: Sequence[Callable[[], Awaitable[T]]], pace: Pace) -> list[T]:
    results: dict[int, T] = {}
    waiting = enumerate(work)

    async def drain() -> None:
        for number, item in waiting:
            results[number] = await item()
            pace.progress(len(results), len(work))

    await calls.together(drain() for _ in work[:IN_FLIGHT])
    return [results[number] for number in range(len(work))]
