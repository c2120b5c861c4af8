"""The worker plugin: it offers this worker's shards to callers, and takes the catalog's orders."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from distributed import WorkerPlugin

from mgknn.arrays import Array, to_host
from mgknn.cluster.protocol import calls, dask_internals, entry_points
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.leaving import hand_over
from mgknn.cluster.protocol.ledger import Ledger
from mgknn.cluster.protocol.messages import Batch, Orders, Report, Spec
from mgknn.cluster.protocol.transports import device_buffers, ucx
from mgknn.cluster.worker.coordinator import Coordinator
from mgknn.cluster.worker.executor import Executor
from mgknn.cluster.worker.meter import Meter
from mgknn.cluster.worker.spool import Spool
from mgknn.cluster.worker.store import Store
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.settings import Limits
from mgknn.storage.draft import Draft
from mgknn.storage.shardfiles import SavedShard


async def enrol(limits: Limits, dask_worker: Any) -> None:
    """Run by the catalog on each worker. Repeating it is harmless."""
    device_buffers.check_allowed(dask_worker.address, dask_worker.security.require_encryption)
    ucx.make_safe()
    folder = None
    if dask_worker.nanny:
        folder = Path(
            await Channel(dask_worker, dask_worker.nanny, limits).run(entry_points.NANNY_FOLDER)
        )
    if PLUGIN not in dask_worker.plugins:
        await dask_internals.add_plugin(dask_worker, Agent(folder, limits), PLUGIN)


class Agent(WorkerPlugin):
    def __init__(self, folder: Path | None, limits: Limits) -> None:
        self._folder, self._limits = folder, limits

    def setup(self, worker: Any) -> None:
        self._worker = worker
        self.folder = self._folder or Path(worker.local_directory, "mgknn")
        self.folder.mkdir(mode=0o700, exist_ok=True)
        self.ledger = Ledger(self.folder, create=True)
        self._executor = Executor(max(2, worker.state.nthreads), self.ledger)
        self._files = Spool(self.folder)
        self._store = Store(worker, self._files, self._executor)
        self._coordinator = Coordinator(worker, self._store, self._files, self._executor)
        self._meter, self._one_save = Meter(), asyncio.Lock()
        self.transition()
        work: dict[str, Any] = {
            "coordinate": self._coordinate,
            "save": self._save,
            "read": self._read,
            "write": self._write,
            **self._coordinator.handlers,
        }
        dask_internals.add_handlers(worker, calls.handlers(work, self._trouble))
        dask_internals.add_handlers(worker, calls.handlers({"sync": self._sync}))
        dask_internals.surround_users_calls(worker, partial(self.ledger.counting_others, +1))

    async def teardown(self, worker: Any) -> None:
        if worker.nanny:
            ucx.keep_listeners(worker)
        else:
            await hand_over(worker, self.folder, self._limits)
        await self._coordinator.close()
        self._store.close()
        self._executor.close()
        await dask_internals.end_heartbeats(worker)

    def transition(self, *_: Any, **__: Any) -> None:
        self.ledger.count_tasks(dask_internals.running_tasks(self._worker))

    def _trouble(self) -> Fault | None:
        slot = self.ledger.overdue(self._limits.stall, self._limits.busy)
        stalled = None if slot is None else Fault(Kind.STALLED, phase=slot["phase"].decode())
        return self._executor.poisoned or stalled

    async def _sync(self, orders: Orders, stamp: float, limits: Limits) -> Report:
        self._limits = limits
        self.transition()
        # Orders that were held up on the way may no longer be safe.
        if time.monotonic() - stamp < limits.stall:
            self._store.obey(orders, limits)
        if self._executor.idle or self._meter.reading_is_due():
            self._check = asyncio.ensure_future(self._executor.run("check", self._check_gpu))
            self._check.add_done_callback(calls.abandon)
        usage = self._meter.usage(self._store.answered())
        return replace(self._store.report(self._trouble()), usage=usage)

    def _check_gpu(self, monitor: Monitor) -> None:
        # Someone else's kernel can ruin the context too.
        if not self._executor.check_context():
            self._meter.read_gpu_memory()

    async def _coordinate(self, batch: Batch, *rest: Any) -> Any:
        began = time.monotonic()
        found = await self._coordinator.coordinate(batch, *rest)
        self._meter.count(len(batch.queries), time.monotonic() - began)
        return found

    async def _save(self, spec: Spec, shard: int, draft: Draft) -> list[SavedShard] | OSError:
        """A full disk is no fault of this worker's, so it is an answer and is not retried."""

        def save(monitor: Monitor) -> list[SavedShard] | OSError:
            block = self._files.open(spec, shard, monitor)
            try:
                return draft.write([block], spec.span(shard)[0], monitor)
            except OSError as error:
                return error

        # One at a time leaves a thread for searches.
        async with self._one_save:
            return await self._executor.run("save", save)

    async def _read(self, spec: Spec, shard: int, rows: slice) -> Block:
        block = (await self._store.loaded(spec, shard)).searcher.block[rows]
        return await self._executor.run("read", lambda _: block.map(lambda a: to_host(a).copy()))

    async def _write(self, spec: Spec, shard: int, transfer: str, piece: Array) -> None:
        await self._executor.run("store", partial(self._files.write, spec, shard, transfer, piece))
