"""A worker's shards: the copies on its disk, those loaded for serving, and the catalog's orders."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from mgknn.arrays import Array
from mgknn.cluster.protocol import shard_file
from mgknn.cluster.protocol.calls import Channel, abandon
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import RESTORE, Orders, Report, ShardKey, Spec
from mgknn.cluster.protocol.transports import device_buffers
from mgknn.cluster.worker import spool
from mgknn.cluster.worker.executor import Executor
from mgknn.search import devices, driver
from mgknn.search.devices import Device
from mgknn.search.engine import open_searcher
from mgknn.search.monitor import Monitor
from mgknn.search.searcher import Searcher
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt


@dataclass
class Loaded:
    searcher: Searcher
    device: Device
    used: float


class Store:
    """Lives on the worker's event loop, and leaves disk and device work to the executor."""

    def __init__(self, worker: Any, files: spool.Spool, executor: Executor) -> None:
        self._worker, self._files, self._executor = worker, files, executor
        self._loaded: dict[ShardKey, Loaded] = {}
        self._tasks: dict[tuple[str, ShardKey], asyncio.Task[Any]] = {}
        self._failures: dict[str, Fault] = {}
        self._one_transfer = asyncio.Lock()
        #: In a row. Each failure turns to the next source.
        self._fetches_failed = 0
        self._answered_by_unloaded: Counter[str] = Counter()

    async def loaded(self, spec: Spec, shard: int) -> Loaded:
        """A spare copy is loaded when a query first asks for it."""
        key = spec.id, shard
        if key not in self._loaded:
            task = self._tasks.get(("load", key)) or self._start(
                "load", key, self._load(spec, shard)
            )
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()
            if key not in self._loaded:
                raise Fault(Kind.MOVED, phase="load", shards=(shard,))
        self._loaded[key].used = time.monotonic()
        return self._loaded[key]

    def rows_on_gpu(self, spec: Spec, shard: int) -> Array | None:
        loaded = self._loaded.get((spec.id, shard))
        return None if loaded is None else loaded.searcher.rows_on_gpu

    async def _load(self, spec: Spec, shard: int) -> None:
        def load(monitor: Monitor) -> Loaded:
            try:
                with monitor.slow_step():
                    device = devices.select(spec.device)
            except ValueError as error:
                raise Fault(Kind.REFUSED, detail=str(error)) from None
            block = self._files.open(spec, shard, monitor)
            searcher = open_searcher(block, spec.metric, device, monitor, copy=False)
            if searcher.rows_on_gpu is not None:
                self._files.page_out(block)
            return Loaded(searcher, device, 0.0)

        self._loaded[spec.id, shard] = await self._executor.run("load", load)

    async def _fetch(self, spec: Spec, shard: int, source: str, limits: Limits) -> None:
        transfer, offset = uuid.uuid4().hex, 0
        try:
            async with self._one_transfer:
                # After a failure it goes through the host, in case the GPU had no room.
                direct = (
                    device_buffers.can_travel(self._worker.address) and not self._fetches_failed
                )
                while offset < shard_file.file_size(spec, shard):
                    channel = Channel(self._worker, source, limits, connect=min(limits.stall, 2))
                    piece = await channel.call("copy", spec, shard, offset, direct)
                    if not len(piece):
                        raise Fault(Kind.MOVED, source)
                    write = partial(self._files.write, spec, shard, transfer, piece)
                    await self._executor.run("repair", write)
                    offset += len(piece)
            self._fetches_failed = 0
        except Fault:
            self._fetches_failed += 1
            await asyncio.sleep(limits.tick)
            raise
        finally:
            self._files.discard((spec.id, shard), transfer)

    async def _restore(self, spec: Spec, shard: int, excerpt: Excerpt) -> None:
        async with self._one_transfer:
            await self._executor.run(
                RESTORE,
                lambda monitor: self._files.assemble(spec, shard, excerpt.blocks(monitor), monitor),
            )

    async def _delete(self, index: str, shard: int | None) -> None:
        def delete(monitor: Monitor) -> None:
            with monitor.slow_step():
                driver.release_memory()
                self._files.forget(index) if shard is None else self._files.discard((index, shard))

        await self._executor.run("drop", delete)

    def _start(
        self, what: str, key: ShardKey, work: Coroutine[Any, Any, None]
    ) -> asyncio.Task[Any]:
        def finished(task: asyncio.Task[Any]) -> None:
            del self._tasks[what, key]
            if not task.cancelled() and isinstance(fault := task.exception(), Fault):
                self._failures[key[0]] = fault.located(self._worker.address, what, (key[1],))

        task = self._tasks[what, key] = asyncio.ensure_future(work)
        task.add_done_callback(finished)
        return task

    def _ensure(self, what: str, key: ShardKey, work: Coroutine[Any, Any, None]) -> None:
        """Start the work, unless it is under way or the catalog has yet to hear that it failed."""
        if (what, key) in self._tasks or (what != "drop" and key[0] in self._failures):
            work.close()
        else:
            self._start(what, key, work)

    def obey(self, orders: Orders, limits: Limits) -> None:
        ordered: dict[str, Any] = {"fetch": orders.fetch, RESTORE: orders.restore}
        for what, key in list(self._tasks):
            unwanted = what in ordered and key not in ordered[what]
            if unwanted or (what != "drop" and (key in orders.drop or key[0] in orders.forget)):
                self._tasks[what, key].cancel()
        # A spare copy that queries are using stays loaded, whatever the catalog believes.
        idle_since = time.monotonic() - limits.stall
        for key in list(self._loaded):
            resting = key in orders.rest and self._loaded[key].used < idle_since
            if resting or key in orders.drop or key[0] in orders.forget:
                self._answered_by_unloaded.update(dict(self._loaded.pop(key).searcher.answered))
            if resting:
                self._ensure(
                    "drop", key, self._executor.run("drop", lambda _: driver.release_memory())
                )
        for index in orders.forget:
            self._ensure("drop", (index, -1), self._delete(index, None))
        for key in orders.drop:
            self._ensure("drop", key, self._delete(*key))
        held = self._files.inventory()[1] if orders.fetch or orders.restore else frozenset()
        for key in sorted(orders.fetch.keys() - held):
            source = orders.fetch[key][self._fetches_failed % len(orders.fetch[key])]
            self._ensure("fetch", key, self._fetch(orders.specs[key[0]], key[1], source, limits))
        for key in sorted(orders.restore.keys() - held):
            work = self._restore(orders.specs[key[0]], key[1], orders.restore[key])
            self._ensure(RESTORE, key, work)
        for key in sorted(orders.serve - self._loaded.keys()):
            self._ensure("load", key, self._load(orders.specs[key[0]], key[1]))

    def report(self, trouble: Fault | None) -> Report:
        indexes, held = self._files.inventory()
        failures, self._failures = self._failures, {}
        used = {index: loaded.device for (index, _), loaded in self._loaded.items()}
        answered: dict[str, Counter[str]] = {index: Counter() for index in used}
        for (index, _), loaded in self._loaded.items():
            answered[index].update(dict(loaded.searcher.answered))
        return Report(
            stamp=time.monotonic(),
            indexes=indexes.union(used, (key[0] for what, key in self._tasks if what != "drop")),
            held=held,
            serving=frozenset(self._loaded),
            failures=failures,
            trouble=trouble,
            devices={index: device.name for index, device in used.items()},
            warnings={index: device.warning for index, device in used.items() if device.warning},
            answered=answered,
        )

    def answered(self) -> Counter[str]:
        """By screen, over every shard that has ever been loaded."""
        counts = (Counter(dict(loaded.searcher.answered)) for loaded in self._loaded.values())
        return sum(counts, self._answered_by_unloaded.copy())

    def close(self) -> None:
        for task in self._tasks.values():
            abandon(task)
        self._loaded.clear()
