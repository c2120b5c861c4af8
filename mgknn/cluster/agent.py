"""The worker plugin: it searches this worker's shards, and coordinates the queries sent to it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from distributed import WorkerPlugin

from mgknn.arrays import Array, to_host
from mgknn.cluster import calls, dask_api, warden
from mgknn.cluster.calls import Line
from mgknn.cluster.faults import Fault, Kind
from mgknn.cluster.lanes import Lanes
from mgknn.cluster.ledger import Ledger
from mgknn.cluster.messages import Orders, Partial, Query, Report, Spec
from mgknn.cluster.retry import Attempt
from mgknn.cluster.spool import Spool
from mgknn.cluster.store import Loaded, Store
from mgknn.search.block import Block
from mgknn.search.merge import merge
from mgknn.search.neighbors import Neighbors, concatenate
from mgknn.search.pace import Pace
from mgknn.settings import Limits

NAME = "mgknn"
#: Queries that are worth a CPU thread of their own.
_LEAST_SHARE = 128


async def enrol(limits: Limits, dask_worker: Any) -> None:
    """Run by the catalog on each worker. Repeating it is harmless."""
    folder = None
    if dask_worker.nanny:
        folder = Path(await Line(dask_worker, dask_worker.nanny, limits).run(warden.folder))
    if NAME not in dask_worker.plugins:
        await dask_api.add_plugin(dask_worker, Agent(folder, limits), NAME)


class Agent(WorkerPlugin):
    def __init__(self, folder: Path | None, limits: Limits) -> None:
        self._folder, self._limits = folder, limits

    def setup(self, worker: Any) -> None:
        self._worker = worker
        self.folder = self._folder or Path(worker.local_directory, "mgknn")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.ledger = Ledger(self.folder, create=True)
        self._lanes = Lanes(max(2, worker.state.nthreads), self.ledger)
        self._files = Spool(self.folder)
        self._store = Store(worker, self._files, self._lanes)
        # One search at a time on a GPU, so that scratch memory is not multiplied.
        self._gpu = asyncio.Lock()
        self.transition()
        work: dict[str, Any] = {
            "coordinate": self._coordinate,
            "search": self._search_for_peer,
            "read": self._read,
            "write": self._write,
            "copy": self._copy,
        }
        dask_api.add_handlers(worker, calls.handlers(work, self._trouble))
        dask_api.add_handlers(worker, calls.handlers({"sync": self._sync}))
        dask_api.surround_run(worker, partial(self.ledger.counting_others, +1))

    async def teardown(self, worker: Any) -> None:
        if not worker.nanny:
            await warden.hand_over(worker, self.folder, self._limits)
        self._store.close()
        self._lanes.close()

    def transition(self, *_: Any, **__: Any) -> None:
        self.ledger.count_tasks(dask_api.running_tasks(self._worker))

    def _trouble(self) -> Fault | None:
        lane = self.ledger.overdue(self._limits.stall, self._limits.busy)
        stalled = None if lane is None else Fault(Kind.STALLED, phase=lane["phase"].decode())
        return self._lanes.poisoned or stalled

    async def _sync(self, orders: Orders, stamp: float, limits: Limits) -> Report:
        self._limits = limits
        self.transition()
        # Orders that were held up on the way may no longer be safe.
        if time.monotonic() - stamp < limits.stall:
            self._store.obey(orders, limits)
        if self._lanes.idle:
            # Someone else's kernel can ruin the context too.
            check = self._lanes.run("check", lambda _: self._lanes.check_context())
            self._check = asyncio.ensure_future(check)
            self._check.add_done_callback(calls.abandon)
        return self._store.report(self._trouble())

    async def _coordinate(self, query: Query, attempt: Attempt) -> Neighbors:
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
        lists = [part.neighbors for part in parts]
        return await self._lanes.run("merge", lambda _: merge(lists, query.k).map(to_host))

    async def _search(self, query: Query, shards: tuple[int, ...], host: bool = False) -> Partial:
        """The result stays on the device, unless it is wanted on the `host`."""
        loaded = [await self._store.loaded(query.spec, shard) for shard in shards]

        async def search(queries: Array) -> Neighbors:
            job = partial(_search_shards, replace(query, queries=queries), shards, loaded, host)
            return await self._lanes.run("search", job)

        if loaded[0].device.kind == "gpu":
            async with self._gpu:
                return Partial(shards, await search(query.queries))
        # Dask gives BLAS one thread, so a worker's cores each take some of the queries.
        shares = min(self._worker.state.nthreads, -(-len(query.queries) // _LEAST_SHARE))
        parts = await calls.together(map(search, np.array_split(query.queries, shares)))
        return Partial(shards, concatenate(parts))

    async def _search_for_peer(self, query: Query, shards: tuple[int, ...]) -> Partial:
        return await self._search(query, shards, host=True)

    async def _read(self, spec: Spec, shard: int, rows: slice) -> Block:
        block = (await self._store.loaded(spec, shard)).searcher.block[rows]
        return await self._lanes.run("read", lambda _: block.map(lambda a: to_host(a).copy()))

    async def _write(self, spec: Spec, shard: int, transfer: str, piece: Array) -> None:
        await self._lanes.run("store", partial(self._files.write, spec, shard, transfer, piece))

    async def _copy(self, spec: Spec, shard: int, offset: int) -> Array:
        return await self._lanes.run("copy", partial(self._files.read, spec, shard, offset))


def _search_shards(
    query: Query, shards: Sequence[int], loaded: Sequence[Loaded], host: bool, pace: Pace
) -> Neighbors:
    queries = loaded[0].device.put(query.queries)
    best: list[Neighbors] = []
    for shard, each in zip(shards, loaded, strict=True):
        found = each.searcher.search(queries, query.k, pace).shifted(query.spec.span(shard)[0])
        best = [merge([*best, found], query.k)]
    return best[0].map(to_host) if host else best[0]
