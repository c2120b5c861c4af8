"""What a worker keeps of the indexes that change: their small segments and deleted positions."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from mgknn.cluster.protocol import calls, dask_internals
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.logs import Scope
from mgknn.cluster.protocol.messages import Batch
from mgknn.cluster.protocol.writer_line import WriterLine
from mgknn.cluster.worker import hardware
from mgknn.cluster.worker.executor import Executor
from mgknn.live.visible import Visible
from mgknn.search import engine
from mgknn.search.block import Block
from mgknn.search.devices import Device
from mgknn.search.monitor import Monitor
from mgknn.search.searcher import Searcher
from mgknn.settings import Limits

#: Seconds for which a part is kept after its last use, unless the newest version has it.
_UNUSED = 2.0


class Follower:
    """Owns the parts of one index's versions that searches here have needed. The writer has them
    all, so they can go at any time. It lives on the worker's event loop."""

    def __init__(self, worker: Any, index: str, executor: Executor) -> None:
        self._worker, self._executor = worker, executor
        self._line = WriterLine(index, self._call_catalog, self._call_worker)
        self._parts: dict[str, Any] = {}
        self._used: dict[str, float] = {}
        self._fetching: dict[str, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Future[None]] = set()
        self._newest: Scope | None = None
        self._limits = Limits.current()
        self._answered_by_dropped: Counter[str] = Counter()
        self.device: Device | None = None

    async def _call_catalog(self, *request: Any) -> Any:
        patience = max(self._limits.recovery, self._limits.stall)
        address = dask_internals.scheduler_address(self._worker)
        return await Channel(
            self._worker, address, self._limits, connect=patience, silence=patience
        ).call(*request)

    async def _call_worker(self, address: str, connect: float, *request: Any) -> Any:
        if address == self._worker.address:
            service = self._worker.plugins[PLUGIN].service
            return await service.call(address, self._limits.tick, *request)
        return await Channel(self._worker, address, self._limits, connect=connect).call(*request)

    async def resolve(self, batch: Batch, leading: bool) -> tuple[Visible, dict[int, Searcher]]:
        """What the batch sees; and if `leading`, the small segments by their first positions."""
        scope, self._limits = batch.scope, batch.limits
        assert scope is not None
        if self._newest is None or scope.serial >= self._newest.serial:
            self._newest = scope
        if leading and self.device is None:
            self.device = await self._executor.run(
                "load", partial(hardware.selected, batch.spec.device)
            )
        small = scope.small if leading else ()
        names = [*scope.deleted, *(name for _, name in small)]
        while lacking := [name for name in names if name not in self._parts]:
            self._used.update(dict.fromkeys(names, time.monotonic()))
            if new := [name for name in lacking if name not in self._fetching]:
                task = calls.in_background(self._fetch(batch, new), self._tasks)
                self._fetching.update(dict.fromkeys(new, task))
            # Another batch's fetch may fail for a version that has gone.
            await asyncio.wait({self._fetching[name] for name in lacking})
            if new:
                task.result()
        self._used.update(dict.fromkeys(names, time.monotonic()))
        visible = Visible(scope.where, tuple(self._parts[name] for name in scope.deleted))
        return visible, {start: self._parts[name] for start, name in small}

    async def _fetch(self, batch: Batch, names: list[str]) -> None:
        """A reply has as many of them as fit a message."""
        assert batch.scope is not None

        def load(monitor: Monitor) -> dict[str, Any]:
            assert self.device is not None
            options = batch.spec.metric, self.device, monitor
            return {
                name: engine.open_searcher(part, *options, copy=False, lazily=True)
                for name, part in parts.items()
                if isinstance(part, Block)
            }

        try:
            parts = await self._line.call(batch.limits, "parts", batch.scope.serial, names)
            if any(isinstance(part, Block) for part in parts.values()):
                parts |= await self._executor.run("load", load)
            self._parts.update(parts)
            self._used.update(dict.fromkeys(parts, time.monotonic()))
        finally:
            for name in names:
                del self._fetching[name]

    @property
    def answered(self) -> Counter[str]:
        return sum(map(_answered, self._parts.values()), self._answered_by_dropped)

    def drop_unused(self) -> None:
        newest, since = self._newest, time.monotonic() - _UNUSED
        wanted: Collection[str] = {*newest.deleted, *(n for _, n in newest.small)} if newest else ()
        for name, used in list(self._used.items()) if not self._fetching else ():
            if used < since and name not in wanted:
                self._answered_by_dropped += _answered(self._parts.pop(name, None))
                del self._used[name]

    def close(self) -> None:
        for task in list(self._tasks):
            calls.abandon(task)
        self._parts.clear()


def _answered(part: object) -> Counter[str]:
    return Counter(dict(getattr(part, "answered", {})))
