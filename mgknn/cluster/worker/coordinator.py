"""A worker's part in searches: searching its shards, and coordinating the batches sent to it."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from mgknn.arrays import Array, namespace, on_gpu, to_host
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.batching import Batcher
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import Answer, Attempt, Batch, Partial, check_each_shard_once
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.cluster.protocol.transports.device_buffers import Parcel
from mgknn.cluster.worker import hardware
from mgknn.cluster.worker.executor import Executors
from mgknn.cluster.worker.loaded import LoadedIndex
from mgknn.cluster.worker.nccl_leader import Leader
from mgknn.cluster.worker.nccl_rank import Rank
from mgknn.cluster.worker.span_exporter import SpanExporter
from mgknn.cluster.worker.store import Store
from mgknn.live.fetching import Fetch
from mgknn.live.selection import Selection
from mgknn.live.visible import Visible
from mgknn.search.block import Block
from mgknn.search.devices import Device
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import Nearest
from mgknn.search.searcher import Searcher

#: Queries that are worth a CPU thread of their own, and the most that one takes at a time.
_LEAST_SHARE, _MOST_SHARE = 128, 512
#: Neighbours in one worker's part, up to which NumPy merges sooner than the parts reach a GPU.
_MOST_MERGED_ON_HOST = 4096


class Coordinator:
    """Owns the batches under way on one worker, and its place in an NCCL group."""

    def __init__(self, worker: Any, store: Store, executors: Executors) -> None:
        self._worker, self._store, self._executors = worker, store, executors
        self._transport = worker.address.partition("://")[0]
        #: The peers that took device buffers when last asked.
        self._takers: set[str] = set()
        self._span_exporter = SpanExporter(worker)
        self._rank = Rank(worker, executors.nccl, self._span_exporter, self._search)
        self._leader = Leader(worker, self._rank, self._span_exporter)
        self._queue = Batcher(self._fan_out)
        #: What other processes call.
        self.handlers: dict[str, Any] = {
            "search": self._search_for_peer,
            "read": self._read,
            "flush": self._span_exporter.flush,
            **self._rank.handlers,
        }

    async def coordinate(self, batch: Batch, attempt: Attempt) -> Answer:
        """One failure fails the attempt; the caller decides what next."""
        with self._queue.admitting(batch):
            if batch.joinable:
                return Answer(await self._queue.join(batch, attempt))
            if isinstance(rows := batch.queries, range):
                batch = batch.of(await self._own_rows(batch, rows, attempt))
            nccl = await self._leader.run(batch, attempt) if batch.ranks else Answer(None)
            whole = await self._fan_out(batch, attempt) if nccl.found is None else nccl.found
            if batch.leave_out:
                shorten = whole.without_self
                whole = await self._executors.merges.run("merge", lambda _: shorten(rows[0]))
            return Answer(whole, nccl.declined)

    async def _read(self, spec: Spec, shard: int, rows: slice) -> Block:
        block = (await self._store.readable(spec, shard)).read(shard, rows)
        return await self._executors.merges.run(
            "read", lambda _: block.map(lambda a: to_host(a) if on_gpu(a) else a.copy())
        )

    async def _own_rows(self, batch: Batch, rows: range, attempt: Attempt) -> Array:
        """They stay on the GPU if no other worker needs them."""
        spec, me = batch.spec, self._worker.address
        alone = attempt.shards_of.keys() == {me} and not batch.ranks

        async def read(shard: int, part: slice) -> Array:
            worker = next(w for w, shards in attempt.shards_of.items() if shard in shards)
            try:
                if alone:
                    return (await self._store.readable(spec, shard)).read(shard, part).rows
                if worker == me:
                    return (await self._read(spec, shard, part)).rows
                channel = Channel(self._worker, worker, batch.limits, connect=attempt.connect)
                return (await channel.call("read", spec, shard, part)).rows
            except Fault as fault:
                raise fault.located(worker, "read", (shard,)) from None

        def joined(monitor: Monitor) -> Array:
            alike = parts if all(map(on_gpu, parts)) else [*map(to_host, parts)]
            return namespace(alike[0]).concatenate(alike)

        parts = await calls.together(read(*each) for each in spec.overlaps(rows))
        # Also of one part: as a view, it would keep rows on a GPU that has to be rid of them.
        return await self._executors.merges.run("read", joined)

    async def _fan_out(self, batch: Batch, attempt: Attempt) -> Any:
        me, peers = self._worker.address, attempt.shards_of.keys() - {self._worker.address}
        wanted = batch.first and peers and me in attempt.shards_of and not batch.has_table
        device = await self._buffer_device(batch.spec, attempt.shards_of[me]) if wanted else None
        direct, on_device = device is not None, batch
        if device is not None and self._takers & peers:
            sending = self._executors.for_gpu_merge
            on_device = batch.of(await sending.run("send", lambda _: device.put(batch.queries)))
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
                channel = Channel(
                    self._worker,
                    worker,
                    batch.limits,
                    connect=attempt.connect,
                    silence=batch.silence,
                )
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
        if not peers:
            return lists[0]
        gpu = any(on_gpu(array) for found in lists for array in _arrays(found)[:1])

        def reduce(monitor: Monitor) -> Any:
            with monitor.span("reduce", gpu=gpu):
                merged = batch.query_type.merge(lists)
            return merged.map(to_host)

        executor = self._executors.for_gpu_merge if gpu else self._executors.merges
        recorder = self._span_exporter.recorder(batch.limits.trace)
        return await executor.run("merge", reduce, recorder, batch.caller)

    async def _buffer_device(self, spec: Spec, shards: tuple[int, ...]) -> Device | None:
        """The GPU that serves these shards, if this worker's comms carry its memory."""
        if not device_buffers.can_travel(self._worker.address):
            return None
        device = (await self._store.readable(spec, shards[0])).device
        return device if device.kind == "gpu" else None

    def _arrived(self, name: str, batch: Batch, found: Any, sent: float) -> None:
        if recorder := self._span_exporter.recorder(batch.limits.trace, transport=self._transport):
            arrays = _arrays(found)
            memory = "device" if any(map(on_gpu, arrays[:1])) else "host"
            recorder.since(name, sent, bytes=sum(int(a.nbytes) for a in arrays), memory=memory)

    async def _search(self, batch: Batch, shards: tuple[int, ...], host: bool = False) -> Any:
        """The result stays on the device, unless it is wanted on the `host`."""
        asked, count, scope = time.time(), len(batch.queries), batch.scope
        visible, small, device = await self._resolve(batch, shards)
        if batch.spec.n_shards:
            index = await self._store.loaded(batch.spec, shards)
        else:
            assert device is not None
            index = LoadedIndex(batch.spec, device)
        searchers = index.searchers(shards, 0 if batch.selects else count)
        self._store.consider_combining(index)

        def loaded() -> Mapping[int, Searcher]:
            # The shards may have been made into one block while it waited.
            whole = index.whole if len(shards) == batch.spec.n_shards else None
            found = {0: whole} if whole else searchers
            return (
                {scope.start + at: each for at, each in found.items()} | small if scope else found
            )

        if isinstance(selection := batch.query_type, Selection):
            assert visible is not None
            return await self._executors.following.run(
                "select",
                lambda monitor: visible.select(selection, loaded(), monitor),
                None,
                batch.caller,
            )
        executor = self._executors.for_search(index.on_cpu, batch.small and not index.streams)

        async def search(part: Batch) -> Any:
            recorder = self._span_exporter.recorder(batch.limits.trace)

            def job(monitor: Monitor) -> Any:
                if recorder:
                    recorder.since("queue", asked)
                return _search_shards(part, visible, loaded(), index.device, host, monitor)

            return await executor.run("search", job, recorder, batch.caller)

        # Dask gives BLAS one thread, so a worker's cores each take some of the queries.
        shares = min(self._worker.state.nthreads, -(-count // _LEAST_SHARE)) if index.on_cpu else 1
        # Callers take turns by shares. But each of a radius search's could fill the room for all.
        if index.on_cpu and isinstance(batch.query_type, Nearest):
            shares *= -(-count // (shares * _MOST_SHARE))
        try:
            if shares == 1:
                return await search(batch)
            parts = map(batch.of, np.array_split(batch.queries, shares))
            return batch.query_type.join(await calls.together(map(search, parts)))
        finally:
            self._store.searched(index)

    async def _resolve(
        self, batch: Batch, shards: tuple[int, ...]
    ) -> tuple[Visible | None, dict[int, Searcher], Device | None]:
        """Which rows the batch sees here, its small segments, and the device that those are on."""
        if (scope := batch.scope) is None:
            return None, {}, None
        leading = scope.leads and (0 in shards or not batch.spec.n_shards)
        if batch.spec.n_shards and not scope.serial:  # Nobody has written to it.
            return Visible(scope.where, ()), {}, None
        follower = self._store.follower(scope.index, self._executors.following)
        return *await follower.resolve(batch, leading), follower.device

    async def _search_for_peer(
        self, batch: Batch, shards: tuple[int, ...], direct: bool, sent: float
    ) -> Partial | Parcel:
        self._arrived("broadcast", batch, batch.queries, sent)
        able = await self._buffer_device(batch.spec, shards) is not None
        found = await self._search(batch, shards, host=not (direct and able))
        part = Partial(shards, found, able, time.time())
        return Parcel(part) if direct and able else part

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
    batch: Batch,
    visible: Visible | None,
    searchers: Mapping[int, Searcher],
    device: Device,
    host: bool,
    monitor: Monitor,
) -> Any:
    seen: Any = visible.views(searchers, monitor) if visible else searchers
    if visible and isinstance(fetch := batch.query_type, Fetch):
        nearest = hardware.current.search(fetch.nearest, seen, batch.queries, device, monitor)
        return fetch.completed(
            nearest,
            lambda selection, where: replace(visible, where=where).select(
                selection, searchers, monitor
            ),
        )
    found = hardware.current.search(batch.query_type, seen, batch.queries, device, monitor)
    return found.map(to_host) if host else found
