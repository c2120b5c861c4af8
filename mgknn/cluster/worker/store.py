"""A worker's shards: the copies on its disk, those loaded for serving, and the catalog's orders."""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from mgknn.cluster.protocol.calls import abandon, as_fault
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import RESTORE, Holding, Orders, ShardKey
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.worker import hardware
from mgknn.cluster.worker.executor import Executor
from mgknn.cluster.worker.follower import Follower
from mgknn.cluster.worker.loaded import LoadedIndex
from mgknn.cluster.worker.spool import Spool
from mgknn.cluster.worker.transfers import Transfers
from mgknn.search import driver
from mgknn.search.devices import Device
from mgknn.search.monitor import Monitor
from mgknn.search.searcher import Searcher
from mgknn.settings import Limits

#: In place of a shard's number, for work on the whole index.
_ALL = -1
_FREEING = ("drop", "unload")
_Work = Callable[[], Coroutine[Any, Any, None]]


class Store:
    """Owns what is loaded, and the work under way on shards.

    It lives on the worker's event loop, and leaves disk and device work to the executor.
    """

    def __init__(self, worker: Any, files: Spool, executor: Executor) -> None:
        self._worker, self._files, self._executor = worker, files, executor
        self._transfers = Transfers(worker, files, executor)
        self._loaded: dict[str, LoadedIndex] = {}
        self._followers: dict[str, Follower] = {}
        self._tasks: dict[tuple[str, ShardKey], asyncio.Task[Any]] = {}
        self._failures: dict[str, Fault] = {}
        self._may_combine = False
        #: The indexes whose holdings may differ from those last reported.
        self._changed: set[str] = set()
        #: By screen, over every shard that has ever been loaded; and each index's part in that.
        self.answered: Counter[str] = Counter()
        self._counted: dict[str, Counter[str]] = {}

    async def loaded(self, spec: Spec, shards: Sequence[int]) -> LoadedIndex:
        """With just those shards ready to be searched. A spare copy is loaded on demand."""
        if index := self._loaded.get(spec.id):
            index.note_use(shards)
        for shard in index.lacking(shards) if index else shards:
            key, load = (spec.id, shard), partial(self._load, spec, shard)
            if not (spec.id in self._loaded and shard in self._loaded[spec.id].shards):
                await asyncio.wait([task := self._start("load", key, load)])
                if not task.cancelled():
                    task.result()
        if (index := self._loaded.get(spec.id)) is None or index.lacking(shards):
            raise Fault(Kind.MOVED, phase="load", shards=tuple(shards))
        index.note_use(shards)
        return index

    async def readable(self, spec: Spec, shard: int) -> LoadedIndex:
        index = self._loaded.get(spec.id)
        ready = index and (index.whole or shard in index.shards)
        return index if index and ready else await self.loaded(spec, [shard])

    def follower(self, index: str, executor: Executor) -> Follower:
        self._changed.add(index)
        if index not in self._followers:
            self._followers[index] = Follower(self._worker, index, executor)
        return self._followers[index]

    def searcher_of(self, spec: Spec, shard: int) -> Searcher | None:
        return self._loaded[spec.id].shards.get(shard) if spec.id in self._loaded else None

    def device(self, spec: Spec) -> Device:
        """As far as it is known yet."""
        return self._loaded[spec.id].device if spec.id in self._loaded else Device("gpu")

    def searched(self, index: LoadedIndex) -> None:
        self._changed.add(index.spec.id)

    def consider_combining(self, index: LoadedIndex) -> None:
        # Other work on shards may be about to take the room.
        if index.worth_combining and self._may_combine and not self._tasks:
            self._start("combine", (index.spec.id, _ALL), partial(self._combine, index))

    async def _load(self, spec: Spec, shard: int) -> None:
        def load(monitor: Monitor) -> tuple[Device, Searcher]:
            device = hardware.selected(spec.device, monitor)
            block = self._files.open(spec, shard, monitor)
            searcher = hardware.current.open(block, spec, device, monitor)
            if searcher.rows_on_gpu is not None:
                self._files.page_out(block)
            return device, searcher

        device, searcher = await self._executor.run("load", load)
        self._loaded.setdefault(spec.id, LoadedIndex(spec, device)).shards[shard] = searcher

    async def _combine(self, index: LoadedIndex) -> None:
        """If there is no room for both forms for a moment, the shards go on serving."""
        spec, parts = index.spec, [index.shards.get(s) for s in range(index.spec.n_shards)]

        def combine(monitor: Monitor) -> Searcher | None:
            room = hardware.current.room(self._worker)[index.device.kind]
            # Workers that share a host's memory may be doing the same, and a lack of it kills.
            needed = spec.n_shards * spec.loaded_bytes(index.on_cpu) * (4 if index.on_cpu else 1)
            with suppress(MemoryError):
                if all(parts) and needed + room.total // 10 <= room.free:
                    return hardware.current.combine(
                        [*filter(None, parts)], spec, index.device, monitor
                    )
            return None

        index.wasted = 0.0
        index.whole = await self._executor.run("combine", combine)

    async def _delete(self, index: str, shard: int) -> None:
        def delete(monitor: Monitor) -> None:
            with monitor.slow_step():
                driver.release_memory()
                self._files.forget(index) if shard == _ALL else self._files.discard((index, shard))

        await self._executor.run("drop", delete)

    async def _release_memory(self) -> None:
        await self._executor.run("drop", lambda _: driver.release_memory())

    def _start(self, what: str, key: ShardKey, work: _Work) -> asyncio.Task[Any]:
        """Unless it is under way. However it fails, the catalog gets to hear."""

        def finished(task: asyncio.Task[Any]) -> None:
            del self._tasks[what, key]
            self._changed.add(key[0])
            if not task.cancelled() and (error := task.exception()):
                fault = as_fault(error).located(self._worker.address, what, (key[1],))
                self._failures[key[0]] = fault

        if (what, key) not in self._tasks:
            self._tasks[what, key] = asyncio.ensure_future(work())
            self._tasks[what, key].add_done_callback(finished)
            self._changed.add(key[0])
        return self._tasks[what, key]

    def obey(self, orders: Orders, limits: Limits) -> None:
        ordered: dict[str, Any] = {"fetch": orders.fetch, RESTORE: orders.restore}
        going, self._may_combine = orders.drop | orders.unload, orders.may_combine
        going |= {(index, _ALL) for index, _ in going}
        for (what, key), task in self._tasks.items():
            unwanted = what in ordered and key not in ordered[what]
            if unwanted or (what not in _FREEING and (key in going or key[0] in orders.forget)):
                task.cancel()
        self._unload(orders, limits)
        for name, follower in list(self._followers.items()):
            follower.drop_unused()
            if name in orders.forget:
                self._followers.pop(name).close()
        for key in [*orders.drop, *((index, _ALL) for index in orders.forget)]:
            self._start("drop", key, partial(self._delete, *key))

        def ensure(what: str, keys: Iterable[ShardKey], work: Callable[..., Any]) -> None:
            for key in sorted(keys):
                # After a failure, nothing more starts until the catalog has heard of it.
                if key[0] not in self._failures:
                    self._start(what, key, partial(work, orders.specs[key[0]], key[1]))

        def absent(keys: Iterable[ShardKey]) -> list[ShardKey]:
            return [key for key in keys if key[1] not in (self._files.held(key[0]) or ())]

        fetch, restore = self._transfers.fetch, self._transfers.restore
        ensure(
            "fetch", absent(orders.fetch), lambda s, n: fetch(s, n, orders.fetch[s.id, n], limits)
        )
        ensure(RESTORE, absent(orders.restore), lambda s, n: restore(s, n, orders.restore[s.id, n]))
        serving = {i: self._loaded[i].serving for i in orders.specs if i in self._loaded}
        ensure("load", [k for k in orders.serve if k[1] not in serving.get(k[0], ())], self._load)

    def _unload(self, orders: Orders, limits: Limits) -> None:
        at_once, resting = _by_index(orders.drop | orders.unload), _by_index(orders.rest)
        doubled = {name for name, index in self._loaded.items() if index.doubled}
        for name in self._loaded.keys() & {*at_once, *resting, *doubled, *orders.forget}:
            index = self._loaded[name]
            # A copy that queries are using stays loaded, whatever the catalog believes.
            gone = at_once[name] | index.idle(resting[name], limits.stall)
            if name in orders.forget:
                gone = set(index.serving)
            if gone & index.serving:
                index.unload(gone, whole=True)
            elif index.doubled:
                index.unload(index.doubled, whole=False)
            else:
                continue
            self._start("unload", (name, _ALL), self._release_memory)

    def holdings(self, *, everything: bool) -> dict[str, Holding | None]:
        """Those that have changed since the last call; or all there are."""
        names = self._changed | self._files.changes(everything=everything)
        self._changed = set()
        busy = {index for what, (index, _) in self._tasks if what not in _FREEING}
        if everything:
            names |= busy | self._loaded.keys() | self._followers.keys()
        return {name: self._holding(name, name in busy) for name in names}

    def _holding(self, name: str, busy: bool) -> Holding | None:
        held, index = self._files.held(name), self._loaded.get(name)
        if counting := index or self._followers.get(name):
            answered = counting.answered
            self.answered.update(answered - self._counted.get(name, Counter()))
            self._counted[name] = answered
            if index is None:
                return Holding(frozenset(), frozenset(), counting.device, False, answered)
            if serving := index.serving:
                return Holding(held or frozenset(), serving, index.device, index.streams, answered)
            del self._loaded[name]
        self._counted.pop(name, None)
        return Holding(held or frozenset()) if busy or held is not None else None

    def failures(self) -> dict[str, Fault]:
        """Since the last call."""
        failures, self._failures = self._failures, {}
        return failures

    def close(self) -> None:
        for task in self._tasks.values():
            abandon(task)
        self._loaded.clear()
        while self._followers:
            self._followers.popitem()[1].close()


def _by_index(keys: Iterable[ShardKey]) -> defaultdict[str, set[int]]:
    shards = defaultdict(set)
    for index, shard in keys:
        shards[index].add(shard)
    return shards
