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
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import (
    Answer,
    Attempt,
    Batch,
    Partial,
    Spec,
    check_each_shard_once,
)
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.cluster.protocol.transports.device_buffers import Parcel
from mgknn.cluster.worker.executor import Executor
from mgknn.cluster.worker.nccl_leader import Leader
from mgknn.cluster.worker.nccl_rank import Rank
from mgknn.cluster.worker.span_exporter import SpanExporter
from mgknn.cluster.worker.spool import Spool
from mgknn.cluster.worker.store import Loaded, Store
from mgknn.search.devices import Device
from mgknn.search.engine import search_all
from mgknn.search.monitor import Monitor

#: Queries that are worth a CPU thread of their own.
_LEAST_SHARE = 128
#: Neighbours in one worker's part, up to which NumPy merges sooner than the parts reach a GPU.
_MOST_MERGED_ON_HOST = 4096


class Coordinator:
    def __init__(self, worker: Any, store: Store, files: Spool, executor: Executor) -> None:
        self._worker, self._store, self._files, self._executor = worker, store, files, executor
        self._transport = worker.address.partition("://")[0]
        # One search at a time on a GPU, so that scratch memory is not multiplied.
        self._gpu = asyncio.Lock()
        #: The peers that took device buffers when last asked.
        self._takers: set[str] = set()
        self._span_exporter = SpanExporter(worker)
        self._rank = Rank(worker, executor.apart(), self._span_exporter, self._search)
        self._leader = Leader(worker, self._rank, self._span_exporter)
        self._queue = Batcher(self._fan_out)
        #: What other processes call.
        self.handlers: dict[str, Any] = {
            "search": self._search_for_peer,
            "copy": self._copy,
            "flush": self._span_exporter.flush,
            **self._rank.handlers,
        }

    async def coordinate(self, batch: Batch, attempt: Attempt) -> Answer:
        """One failure fails the attempt; the caller decides what next."""
        with self._queue.admitting(batch):
            if batch.members and (found := await self._leader.run(batch, attempt)) is not None:
                return Answer(found, over_nccl=True)
            run = self._queue.join if batch.joinable else self._fan_out
            return Answer(await run(batch, attempt), over_nccl=False)

    async def _fan_out(self, batch: Batch, attempt: Attempt) -> Any:
        me, peers = self._worker.address, attempt.shards_of.keys() - {self._worker.address}
        wanted = batch.first and peers and me in attempt.shards_of
        device = await self._buffer_device(batch.spec, attempt.shards_of[me]) if wanted else None
        direct, on_device = device is not None, batch
        if device is not None and self._takers & peers:
            on_device = batch.of(
                await self._executor.run("send", lambda _: device.put(batch.queries))
            )
        small = len(batch.queries) * batch.query_type.per_query <= _MOST_MERGED_ON_HOST
        host = not peers or (small and not device_buffers.can_travel(me))

        async def ask(worker: str) -> tuple[tuple[int, ...], Any]:
            shards = attempt.shards_of[worker]
            try:
                if worker == me:
                    if peers:
                        # Their requests leave first, or the search would hold them up for the GIL.
                        await asyncio.sleep(0)
                    return shards, await self._search(on_device, shards, host)
                sent = on_device if worker in self._takers else batch
                channel = Channel(self._worker, worker, batch.limits, connect=attempt.connect)
                arguments = sent, shards, direct, time.time()
                part: Partial = await channel.call(
                    "search", *arguments, buffers=on_gpu(sent.queries)
                )
            except Fault as fault:
                self._takers.discard(worker)
                raise fault.located(worker, "search", shards) from None
            (self._takers.add if part.takes_buffers else self._takers.discard)(worker)
            self._arrived("exchange", batch, part.found, part.ready)
            return part.shards, part.found

        workers = sorted(attempt.shards_of, key=lambda worker: worker != me)
        # A query that may be poison tries itself on one worker before it reaches the others.
        parts = [await ask(workers.pop(0))] if attempt.alone else []
        parts += await calls.together(map(ask, reversed(workers)))
        searched, lists = zip(*parts, strict=True)
        check_each_shard_once(batch.spec, searched)

        def reduce(monitor: Monitor) -> Any:
            with monitor.span("reduce", gpu=any(on_gpu(_arrays(found)[0]) for found in lists)):
                merged = batch.query_type.merge(lists)
            return merged.map(to_host)

        return await self._executor.run(
            "merge", reduce, self._span_exporter.recorder(batch.limits.trace)
        )

    async def _buffer_device(self, spec: Spec, shards: tuple[int, ...]) -> Device | None:
        """The GPU that serves these shards, if this worker's comms carry its memory."""
        if not device_buffers.can_travel(self._worker.address):
            return None
        device = (await self._store.loaded(spec, shards[0])).device
        return device if device.kind == "gpu" else None

    def _arrived(self, name: str, batch: Batch, found: Any, sent: float) -> None:
        if recorder := self._span_exporter.recorder(batch.limits.trace, transport=self._transport):
            arrays = _arrays(found)
            memory = "device" if on_gpu(arrays[0]) else "host"
            recorder.since(name, sent, bytes=sum(int(a.nbytes) for a in arrays), memory=memory)

    async def _search(self, batch: Batch, shards: tuple[int, ...], host: bool = False) -> Any:
        """The result stays on the device, unless it is wanted on the `host`."""
        asked = time.time()
        loaded = [await self._store.loaded(batch.spec, shard) for shard in shards]

        async def search(queries: Array) -> Any:
            recorder = self._span_exporter.recorder(batch.limits.trace)

            def job(monitor: Monitor) -> Any:
                if recorder:
                    recorder.since("queue", asked)
                return _search_shards(batch.of(queries), shards, loaded, host, monitor)

            return await self._executor.run("search", job, recorder)

        if loaded[0].device.kind == "gpu":
            async with self._gpu:
                return await search(batch.queries)
        # Dask gives BLAS one thread, so a worker's cores each take some of the queries.
        shares = min(self._worker.state.nthreads, -(-len(batch.queries) // _LEAST_SHARE))
        parts = await calls.together(map(search, np.array_split(batch.queries, shares)))
        return batch.query_type.join(parts)

    async def _search_for_peer(
        self, batch: Batch, shards: tuple[int, ...], direct: bool, sent: float
    ) -> Partial | Parcel:
        self._arrived("broadcast", batch, batch.queries, sent)
        able = await self._buffer_device(batch.spec, shards) is not None
        found = await self._search(batch, shards, host=not (direct and able))
        part = Partial(shards, found, able, time.time())
        return Parcel(part) if direct and able else part

    async def _copy(self, spec: Spec, shard: int, offset: int, direct: bool) -> Any:
        """A piece of a shard's file, which begins with its rows. Those can go `direct`."""
        able = direct and device_buffers.can_travel(self._worker.address)
        rows = self._store.rows_on_gpu(spec, shard) if able else None
        if rows is None or offset >= rows.nbytes:
            return await self._executor.run("copy", partial(self._files.read, spec, shard, offset))
        piece = slice(offset, offset + messages.MESSAGE_BYTES)
        return await self._executor.run(
            "copy", lambda _: Parcel(rows.ravel().view(np.uint8)[piece])
        )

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
    batch: Batch, shards: Sequence[int], loaded: Sequence[Loaded], host: bool, monitor: Monitor
) -> Any:
    starts = [batch.spec.span(shard)[0] for shard in shards]
    searchers = {start: each.searcher for start, each in zip(starts, loaded, strict=True)}
    found = search_all(batch.query_type, searchers, loaded[0].device.put(batch.queries), monitor)
    return found.map(to_host) if host else found
