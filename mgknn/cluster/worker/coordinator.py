"""A worker's part in queries: searching its own shards, and coordinating those sent to it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, on_gpu, to_host
from mgknn.cluster.protocol import calls, messages
from mgknn.cluster.protocol.batching import Batcher
from mgknn.cluster.protocol.calls import Line
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import (
    Answer,
    Attempt,
    Partial,
    Query,
    Spec,
    check_each_shard_once,
)
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.cluster.protocol.transports.device_buffers import Parcel
from mgknn.cluster.worker.executor import Lanes
from mgknn.cluster.worker.nccl_leader import Leader
from mgknn.cluster.worker.nccl_rank import Rank
from mgknn.cluster.worker.span_exporter import Outbox
from mgknn.cluster.worker.spool import Spool
from mgknn.cluster.worker.store import Loaded, Store
from mgknn.search.devices import Device
from mgknn.search.engine import search_all
from mgknn.search.monitor import Pace

#: Queries that are worth a CPU thread of their own.
_LEAST_SHARE = 128
#: Neighbours in one worker's part, up to which NumPy merges sooner than the parts reach a GPU.
_MOST_MERGED_ON_HOST = 4096


class Coordinator:
    def __init__(self, worker: Any, store: Store, files: Spool, lanes: Lanes) -> None:
        self._worker, self._store, self._files, self._lanes = worker, store, files, lanes
        self._transport = worker.address.partition("://")[0]
        # One search at a time on a GPU, so that scratch memory is not multiplied.
        self._gpu = asyncio.Lock()
        #: The peers that took device buffers when last asked.
        self._takers: set[str] = set()
        self._outbox = Outbox(worker)
        self._rank = Rank(worker, lanes.apart(), self._outbox, self._search)
        self._leader = Leader(worker, self._rank, self._outbox)
        self._queue = Batcher(self._fan_out)
        #: What other processes call.
        self.handlers: dict[str, Any] = {
            "search": self._search_for_peer,
            "copy": self._copy,
            "flush": self._outbox.flush,
            **self._rank.handlers,
        }

    async def coordinate(self, query: Query, attempt: Attempt) -> Answer:
        """One failure fails the attempt; the caller decides what next."""
        with self._queue.admitting(query):
            if query.members and (found := await self._leader.run(query, attempt)) is not None:
                return Answer(found, over_nccl=True)
            run = self._queue.join if query.joinable else self._fan_out
            return Answer(await run(query, attempt), over_nccl=False)

    async def _fan_out(self, query: Query, attempt: Attempt) -> Any:
        me, peers = self._worker.address, attempt.shards_of.keys() - {self._worker.address}
        wanted = query.first and peers and me in attempt.shards_of
        device = await self._buffer_device(query.spec, attempt.shards_of[me]) if wanted else None
        direct, on_device = device is not None, query
        if device is not None and self._takers & peers:
            on_device = query.of(await self._lanes.run("send", lambda _: device.put(query.queries)))
        small = len(query.queries) * query.goal.per_query <= _MOST_MERGED_ON_HOST
        host = not peers or (small and not device_buffers.can_travel(me))

        async def ask(worker: str) -> tuple[tuple[int, ...], Any]:
            shards = attempt.shards_of[worker]
            try:
                if worker == me:
                    if peers:
                        # Their requests leave first, or the search would hold them up for the GIL.
                        await asyncio.sleep(0)
                    return shards, await self._search(on_device, shards, host)
                sent = on_device if worker in self._takers else query
                line = Line(self._worker, worker, query.limits, connect=attempt.connect)
                arguments = sent, shards, direct, time.time()
                part: Partial = await line.call("search", *arguments, buffers=on_gpu(sent.queries))
            except Fault as fault:
                self._takers.discard(worker)
                raise fault.located(worker, "search", shards) from None
            (self._takers.add if part.takes_buffers else self._takers.discard)(worker)
            self._arrived("exchange", query, part.found, part.ready)
            return part.shards, part.found

        workers = sorted(attempt.shards_of, key=lambda worker: worker != me)
        # A query that may be poison tries itself on one worker before it reaches the others.
        parts = [await ask(workers.pop(0))] if attempt.alone else []
        parts += await calls.together(map(ask, reversed(workers)))
        searched, lists = zip(*parts, strict=True)
        check_each_shard_once(query.spec, searched)

        def reduce(pace: Pace) -> Any:
            with pace.span("reduce", gpu=any(on_gpu(_arrays(found)[0]) for found in lists)):
                merged = query.goal.merge(lists)
            return merged.map(to_host)

        return await self._lanes.run("merge", reduce, self._outbox.recorder(query.limits.trace))

    async def _buffer_device(self, spec: Spec, shards: tuple[int, ...]) -> Device | None:
        """The GPU that serves these shards, if this worker's comms carry its memory."""
        if not device_buffers.can_travel(self._worker.address):
            return None
        device = (await self._store.loaded(spec, shards[0])).device
        return device if device.kind == "gpu" else None

    def _arrived(self, name: str, query: Query, found: Any, sent: float) -> None:
        if recorder := self._outbox.recorder(query.limits.trace, transport=self._transport):
            arrays = _arrays(found)
            memory = "device" if on_gpu(arrays[0]) else "host"
            recorder.since(name, sent, bytes=sum(int(a.nbytes) for a in arrays), memory=memory)

    async def _search(self, query: Query, shards: tuple[int, ...], host: bool = False) -> Any:
        """The result stays on the device, unless it is wanted on the `host`."""
        asked = time.time()
        loaded = [await self._store.loaded(query.spec, shard) for shard in shards]

        async def search(queries: Array) -> Any:
            recorder = self._outbox.recorder(query.limits.trace)

            def job(pace: Pace) -> Any:
                if recorder:
                    recorder.since("queue", asked)
                return _search_shards(query.of(queries), shards, loaded, host, pace)

            return await self._lanes.run("search", job, recorder)

        if loaded[0].device.kind == "gpu":
            async with self._gpu:
                return await search(query.queries)
        # Dask gives BLAS one thread, so a worker's cores each take some of the queries.
        shares = min(self._worker.state.nthreads, -(-len(query.queries) // _LEAST_SHARE))
        parts = await calls.together(map(search, np.array_split(query.queries, shares)))
        return query.goal.join(parts)

    async def _search_for_peer(
        self, query: Query, shards: tuple[int, ...], direct: bool, sent: float
    ) -> Partial | Parcel:
        self._arrived("broadcast", query, query.queries, sent)
        able = await self._buffer_device(query.spec, shards) is not None
        found = await self._search(query, shards, host=not (direct and able))
        part = Partial(shards, found, able, time.time())
        return Parcel(part) if direct and able else part

    async def _copy(self, spec: Spec, shard: int, offset: int, direct: bool) -> Any:
        """A piece of a shard's file, which begins with its rows. Those can go `direct`."""
        able = direct and device_buffers.can_travel(self._worker.address)
        rows = self._store.rows_on_gpu(spec, shard) if able else None
        if rows is None or offset >= rows.nbytes:
            return await self._lanes.run("copy", partial(self._files.read, spec, shard, offset))
        piece = slice(offset, offset + messages.MESSAGE_BYTES)
        return await self._lanes.run("copy", lambda _: Parcel(rows.ravel().view(np.uint8)[piece]))

    async def close(self) -> None:
        self._leader.close()
        await self._rank.close()


def _arrays(found: Any) -> list[Array]:
    if hasattr(found, "nbytes"):
        return [found]
    arrays: list[Array] = []

    def note(array: Array) -> Array:
        arrays.append(array)
        return array

    found.map(note)
    return arrays


def _search_shards(
    query: Query, shards: Sequence[int], loaded: Sequence[Loaded], host: bool, pace: Pace
) -> Any:
    starts = [query.spec.span(shard)[0] for shard in shards]
    searchers = {start: each.searcher for start, each in zip(starts, loaded, strict=True)}
    found = search_all(query.goal, searchers, loaded[0].device.put(query.queries), pace)
    return found.map(to_host) if host else found
