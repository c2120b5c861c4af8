"""A worker's part in queries: searching its own shards, and coordinating those sent to it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.cluster import calls
from mgknn.cluster.calls import Line
from mgknn.cluster.faults import Fault
from mgknn.cluster.lanes import Lanes
from mgknn.cluster.messages import Spec
from mgknn.cluster.retry import Attempt
from mgknn.cluster.spool import Spool
from mgknn.cluster.store import Loaded, Store
from mgknn.search.goals import Goal
from mgknn.search.pace import Pace
from mgknn.settings import Limits

#: Queries that are worth a CPU thread of their own.
_LEAST_SHARE = 128


@dataclass(frozen=True)
class Query:
    spec: Spec
    queries: Array
    goal: Goal[Any]
    limits: Limits


@dataclass(frozen=True)
class Partial:
    """What the goal found within the named shards."""

    shards: tuple[int, ...]
    found: Any


class Coordinator:
    def __init__(self, worker: Any, store: Store, files: Spool, lanes: Lanes) -> None:
        self._worker, self._store, self._files, self._lanes = worker, store, files, lanes
        # One search at a time on a GPU, so that scratch memory is not multiplied.
        self._gpu = asyncio.Lock()
        #: What other workers call.
        self.handlers: dict[str, Any] = {"search": self._search_for_peer, "copy": self._copy}

    async def coordinate(self, query: Query, attempt: Attempt) -> Any:
        """Fan out, and merge here. One failure fails the attempt; the caller decides what next."""
        me = self._worker.address

        async def ask(worker: str) -> Partial:
            shards = attempt.shards_of[worker]
            try:
                if worker == me:
                    return await self._search(query, shards)
                line = Line(self._worker, worker, query.limits, connect=attempt.connect)
                found: Partial = await line.call("search", query, shards)
                return found
            except Fault as fault:
                raise fault.located(worker, "search", shards) from None

        workers = sorted(attempt.shards_of, key=lambda worker: worker != me)
        if attempt.alone:
            parts = [await ask(worker) for worker in workers]
        else:
            parts = await calls.together(map(ask, workers))
        seen = sorted(shard for part in parts for shard in part.shards)
        if seen != list(range(query.spec.n_shards)):
            raise RuntimeError(f"The partial results cover shards {seen}, not each shard once.")
        lists = [part.found for part in parts]
        return await self._lanes.run("merge", lambda _: query.goal.merge(lists).map(to_host))

    async def _search(self, query: Query, shards: tuple[int, ...], host: bool = False) -> Partial:
        """The result stays on the device, unless it is wanted on the `host`."""
        loaded = [await self._store.loaded(query.spec, shard) for shard in shards]

        async def search(queries: Array) -> Any:
            job = partial(_search_shards, replace(query, queries=queries), shards, loaded, host)
            return await self._lanes.run("search", job)

        if loaded[0].device.kind == "gpu":
            async with self._gpu:
                return Partial(shards, await search(query.queries))
        # Dask gives BLAS one thread, so a worker's cores each take some of the queries.
        shares = min(self._worker.state.nthreads, -(-len(query.queries) // _LEAST_SHARE))
        parts = await calls.together(map(search, np.array_split(query.queries, shares)))
        return Partial(shards, query.goal.join(parts))

    async def _search_for_peer(self, query: Query, shards: tuple[int, ...]) -> Partial:
        return await self._search(query, shards, host=True)

    async def _copy(self, spec: Spec, shard: int, offset: int) -> Array:
        return await self._lanes.run("copy", partial(self._files.read, spec, shard, offset))

    async def close(self) -> None:
        pass


def _search_shards(
    query: Query, shards: Sequence[int], loaded: Sequence[Loaded], host: bool, pace: Pace
) -> Any:
    queries, goal = loaded[0].device.put(query.queries), query.goal
    best: list[Any] = []
    for shard, each in zip(shards, loaded, strict=True):
        found = goal.search(each.searcher, queries, pace).shifted(query.spec.span(shard)[0])
        best = [goal.merge([*best, found])]
    return best[0].map(to_host) if host else best[0]
