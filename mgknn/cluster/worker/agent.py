"""The worker plugin: it offers this worker's shards to callers, and takes the catalog's orders."""

from __future__ import annotations

import asyncio
import time
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from distributed import WorkerPlugin

from mgknn.arrays import Array
from mgknn.cluster.protocol import calls, dask_internals, entry_points, shard_file, transports
from mgknn.cluster.protocol.calls import Channel, Service
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.leaving import hand_over
from mgknn.cluster.protocol.ledger import Ledger
from mgknn.cluster.protocol.logs import Appointment
from mgknn.cluster.protocol.messages import Answer, Attempt, Batch, Orders, Report, Room
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.protocol.transports import device_buffers, ucx
from mgknn.cluster.protocol.transports.device_buffers import Parcel
from mgknn.cluster.worker import hardware, host_memory
from mgknn.cluster.worker.coordinator import Coordinator
from mgknn.cluster.worker.executor import Executors
from mgknn.cluster.worker.fence import Fence
from mgknn.cluster.worker.meter import Meter
from mgknn.cluster.worker.mirror import Mirror
from mgknn.cluster.worker.spool import Spool
from mgknn.cluster.worker.store import Store
from mgknn.search import driver
from mgknn.search.monitor import Monitor
from mgknn.settings import Limits
from mgknn.storage.draft import Draft
from mgknn.storage.shardfiles import SavedShard

#: Seconds between two readings of the memory and the disk, unless the shards have changed.
_READING_INTERVAL = 0.4
#: And between two looks at whether the files are still there.
_AUDIT_INTERVAL = 1.5
_enrolling: WeakKeyDictionary[Any, asyncio.Lock] = WeakKeyDictionary()


async def enrol(limits: Limits, dask_worker: Any) -> None:
    """Run by the catalog on each worker. Repeating it is harmless."""
    device_buffers.check_allowed(dask_worker.address, dask_worker.security.require_encryption)
    transports.make_safe()
    folder = Path(dask_worker.local_directory, "mgknn")
    if dask_worker.nanny:
        nanny = Channel(dask_worker, dask_worker.nanny, limits)
        try:
            folder = Path(await nanny.run(entry_points.NANNY_FOLDER))
        except Fault:
            if dask_internals.is_running(dask_worker):
                raise
            return  # They are closing, and Dask would log a traceback.
    async with _enrolling.setdefault(dask_worker, asyncio.Lock()):
        if PLUGIN not in dask_worker.plugins:
            opened = await asyncio.to_thread(_open, folder)
            await dask_internals.add_plugin(dask_worker, Agent(folder, *opened, limits), PLUGIN)


def _open(folder: Path) -> tuple[Ledger, Spool]:
    try:
        folder.mkdir(mode=0o700, exist_ok=True)
        return Ledger(folder, create=True), Spool(folder)
    except OSError as error:
        raise OSError(f"The scratch folder {folder} cannot be used: {error}") from None


class Agent(WorkerPlugin):
    """Owns the parts of mgknn in one worker, and the calls that they offer."""

    def __init__(self, folder: Path, ledger: Ledger, files: Spool, limits: Limits) -> None:
        self.folder, self.ledger, self._files, self._limits = folder, ledger, files, limits
        self.service: Service | None = None

    def setup(self, worker: Any) -> None:
        host_memory.keep_freed_memory()
        self._worker = worker
        self._executors = Executors(worker.state.nthreads, self.ledger)
        self._background = self._executors.background
        self._store = Store(worker, self._files, self._background)
        self._coordinator = Coordinator(worker, self._store, self._executors)
        self._meter, self._fence, self._saves = Meter(), Fence(), asyncio.Semaphore(2)
        self._mirror = Mirror(self._files, self._executors.following)
        #: Once this worker has been appointed to write to some index.
        self._writers: Any = None
        self._room: dict[str, Room] = {}
        self._gpu_memory: tuple[int, int] | None = None
        self._readings: set[asyncio.Future[None]] = set()
        self._stamp = self._read_at = self._audited_at = 0.0
        self.transition()
        work: dict[str, Any] = {
            "coordinate": self._coordinate,
            "save": self._save,
            "write": self._write,
            "copy": self._copy,
            "memory": self._memory_left,
            "idle": self._idle,
            "appoint": self._appoint,
            "writer": self._call_writer,
            "mirror": self._mirror.change,
            "mirrored": self._mirror.read,
            **self._coordinator.handlers,
        }
        self.service = Service(work, self._trouble)
        dask_internals.add_handlers(worker, self.service.handlers)
        dask_internals.add_handlers(worker, Service({"sync": self._sync}).handlers)
        dask_internals.surround_users_calls(worker, partial(self.ledger.counting_others, +1))

    async def teardown(self, worker: Any) -> None:
        if worker.nanny:
            ucx.keep_listeners(worker)
        elif self._files.changes(everything=True):
            await hand_over(worker, self._limits)
        if self._writers:
            self._writers.close()
        await self._coordinator.close()
        self._store.close()
        self._executors.close()
        await dask_internals.end_heartbeats(worker)

    def transition(self, *_: Any, **__: Any) -> None:
        self.ledger.count_tasks(dask_internals.running_tasks(self._worker))

    def _trouble(self) -> Fault | None:
        slot = self.ledger.overdue(self._limits.stall, self._limits.busy)
        stalled = None if slot is None else Fault(Kind.STALLED, phase=slot["phase"].decode())
        return self._executors.poisoned or stalled

    async def _sync(self, orders: Orders, stamp: float, limits: Limits) -> Report:
        self._limits = limits
        self.transition()
        # Orders that were held up on the way may no longer be safe.
        if time.monotonic() - stamp < limits.stall:
            self._fence.note(orders, until=stamp + limits.stall)
            self._store.obey(orders, limits)
            self._mirror.forget(orders.forget)
            if self._writers:
                self._writers.obey(orders)
        # If the catalog has missed a report, it needs to hear everything again.
        in_step, self._stamp = bool(stamp) and stamp == self._stamp, time.monotonic()
        holdings = self._store.holdings(everything=not in_step)
        if not self._readings and (holdings or self._stamp - self._read_at > _READING_INTERVAL):
            calls.in_background(self._executors.merges.run("check", self._read), self._readings)
        return Report(
            self._stamp,
            holdings,
            in_step,
            self._meter.demand(),
            self._store.failures(),
            self._trouble(),
            self._fence.epoch,
            self._room,
            self._meter.usage(self._store.answered, self._gpu_memory),
        )

    def _read(self, monitor: Monitor) -> None:
        if time.monotonic() - self._audited_at > _AUDIT_INTERVAL:
            self._files.audit()
            self._audited_at = time.monotonic()
        # Someone else's kernel can ruin the context too.
        if not self._executors.check_context():
            self._read_at, self._gpu_memory = time.monotonic(), driver.gpu_usage()
            self._room = {**hardware.current.room(self._worker), "disk": self._files.room()}

    async def _memory_left(self, choice: str) -> int | None:
        """For the rows of an index on that device, unless they would go to a GPU."""

        def ask(monitor: Monitor) -> int | None:
            with monitor.slow_step():
                on_cpu = hardware.current.uses_cpu(choice)
            return host_memory.memory_left(self._worker) if on_cpu else None

        return await self._executors.merges.run("check", ask)

    async def _idle(self) -> bool:
        """Whether it has no task of its own, and so could help with another worker's."""
        return dask_internals.is_idle(self._worker)

    async def _coordinate(self, batch: Batch, attempt: Attempt) -> Answer:
        batch = self._fence.admit(batch)
        if batch.selects:
            return await self._coordinator.coordinate(batch, attempt)
        with self._meter.counting(batch, attempt.shards_of, self._store.device(batch.spec)):
            return await self._coordinator.coordinate(batch, attempt)

    async def _appoint(self, appointment: Appointment) -> Any:
        if self._writers is None:
            kind = await self._background.run("open", lambda _: entry_points.WRITERS.resolved())
            parts = self._executors, self._fence, self._meter.count
            self._writers = self._writers or kind(self._worker, *parts)
        return await self._writers.appoint(appointment)

    async def _call_writer(self, index: str, op: str, *arguments: object) -> Any:
        if self._writers is None:
            raise Fault(Kind.MOVED)
        return await self._writers.call(index, op, *arguments)

    async def _save(self, spec: Spec, shard: int, draft: Draft) -> list[SavedShard] | OSError:
        """A full disk is no fault of this worker's, so it is an answer and is not retried."""

        def save(monitor: Monitor) -> list[SavedShard] | OSError:
            block = self._files.open(spec, shard, monitor)
            try:
                return draft.write([block], spec.span(shard)[0], monitor)
            except OSError as error:
                return error

        # The other threads are left for repairs.
        async with self._saves:
            return await self._background.run("save", save)

    async def _write(self, spec: Spec, shard: int, transfer: str, piece: Array) -> None:
        await self._background.run(
            "store", partial(self._files.write, spec, shard, transfer, piece)
        )

    async def _copy(self, spec: Spec, shard: int, offset: int, direct: bool) -> Any:
        """A piece of a shard's file, which begins with its rows. Those can go `direct`."""
        able = direct and device_buffers.can_travel(self._worker.address)
        searcher = self._store.searcher_of(spec, shard) if able else None
        if searcher is None or (rows := searcher.rows_on_gpu) is None or offset >= rows.nbytes:
            return await self._background.run(
                "copy", partial(self._files.read, spec, shard, offset)
            )
        piece = slice(offset, offset + shard_file.piece_bytes())
        return await self._background.run(
            "copy", lambda _: Parcel(rows.ravel().view(np.uint8)[piece])
        )
