"""A worker as the host of a writer: where its segments go, and where it commits."""

from __future__ import annotations

import asyncio
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from distributed import Reschedule

from mgknn.cluster.client import files
from mgknn.cluster.client.link import Link
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.client.snapshot import RemoteSnapshot
from mgknn.cluster.client.versions import Snapshots
from mgknn.cluster.protocol import calls, dask_internals, sharding
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.logs import Appointment, Head, Sharded
from mgknn.cluster.protocol.readiness import Readiness, failure
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.writer.mirrors import Mirrors
from mgknn.inputs.dataset import Description
from mgknn.live import changes, history, policy
from mgknn.live.host import State
from mgknn.live.snapshot import Summary
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.storage.draft import Draft
from mgknn.storage.folder import Folder
from mgknn.storage.log import FolderLog
from mgknn.storage.shardfiles import SavedShard, Vanished
from mgknn.storage.versions import Segment, Version


class _Link(Link):
    """Its callers are no Dask tasks."""

    def waiting(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _scheduler_error(self, fault: Fault) -> Exception:
        error = super()._scheduler_error(fault)
        return Fault(Kind.MOVED) if isinstance(error, Reschedule) else error


@dataclass(eq=False)
class _Rows:
    """While it lives, so does the segment. Only a small one's rows are here."""

    block: Block | None = None


class WorkerHost:
    """Owns the record of the large segments, and the log."""

    def __init__(self, worker: Any, appointment: Appointment, executors: Any) -> None:
        self._appointment, self._executors, self.spec = appointment, executors, appointment.spec
        self._loop, self._jobs = dask_internals.event_loop(worker), set[asyncio.Future[Any]]()
        self._link = link = _Link(worker, appointment.limits)
        self._index = RemoteRows(self.spec, link.scheduler, link.limits, link=link)
        self._snapshots = Snapshots(link)
        self.log: FolderLog | None = None
        self.mirrors = Mirrors(link, self.spec.id, appointment.epoch, self.catalog)
        self._sharded = dict(appointment.sharded)
        self._alive: WeakValueDictionary[str, _Rows] = WeakValueDictionary()
        #: The large segments that the catalog can read from files; and those not needed last time.
        self._on_file, self._unneeded = set[str](), set[str]()
        #: By serial, the versions that callers may still ask for.
        self._versions: dict[int, Version] = {}

    async def catalog(self, op: str, *arguments: object) -> Any:
        """Raises a `Fault` if this is no longer the writer."""
        writer = self.spec.id, self._appointment.epoch
        if (reply := await self._link.call_catalog("as_writer", *writer, op, *arguments)) is False:
            raise Fault(Kind.MOVED)
        return reply

    def _run(self, work: Any, monitor: Any) -> Any:
        return self._link.run(work, monitor)

    def open(self, monitor: Monitor) -> State:
        """The newest version, once no earlier writer can add to it."""
        appointed, rows = self._appointment, {}
        if self.spec.origin:
            with monitor.slow_step():
                folder = Folder(self.spec.origin)
                self.log = FolderLog.open(folder, self.spec.id, resuming=appointed.resuming)
            version = self.log.head
        else:
            version = history.following(
                appointed.first or self._run(self.mirrors.newest(), monitor)
            )
        for segment in version.segments:
            if segment.name not in self._sharded and segment.nbytes > policy.SMALL_BYTES:
                self._load(segment, version, monitor)
            block = None if segment.name in self._sharded else self.block(segment, version, monitor)
            rows[segment.name] = self._alive[segment.name] = _Rows(block)
        if self.log is not None:
            return State(version, rows)
        state = (
            changes.first_state(self, version, rows, monitor)
            if appointed.first
            else State(version, rows)
        )
        self.commit(state, monitor)
        return state

    def _load(self, segment: Segment, version: Version, monitor: Monitor) -> None:
        assert self.log is not None
        spec, contents = self._plan(segment, monitor), self.log.contents(segment, version.schema)
        self._run(
            self._link.call_catalog("define", spec, sharding.excerpts(contents, spec)), monitor
        )
        self._await(spec, monitor)
        self._on_file.add(segment.name)

    def start(self, phase: str, job: Callable[[Monitor], None], delay: float = 0) -> None:
        executor = self._executors.commits if phase == "commit" else self._executors.upkeep

        async def run() -> None:
            await asyncio.sleep(delay)
            await executor.run(phase, job)

        self._loop.call_soon_threadsafe(lambda: calls.in_background(run(), self._jobs))

    def close(self) -> None:
        for job in list(self._jobs):
            calls.abandon(job)

    def told(self, version: Version) -> Head:
        """Of a version that is committed, whose parts a caller may then ask for."""
        self._versions[version.serial] = version
        return self.head(version)

    def head(self, version: Version) -> Head:
        large = [(s, self._sharded.get(s.name)) for s in version.segments]
        return Head(
            Summary.of(version),
            version.serial,
            version.stamp,
            tuple(Sharded(s.start, s.stop, spec) for s, spec in large if spec),
            tuple((s.start, s.name) for s, spec in large if not spec),
            tuple(run.name for run in version.deleted),
        )

    def snapshot(self, state: State) -> RemoteSnapshot:
        head = self.told(state.version) if state.version.stamp else self.head(state.version)
        return self._snapshots.of(head, self._index, self._index.lease)

    def known(self, serial: int) -> Version | None:
        return self._versions.get(serial)

    def version(self, serial: int, monitor: Monitor) -> Version:
        """Raises `LookupError` if it has gone."""
        if (known := self._versions.get(serial)) is not None:
            return known
        if self.log is None:
            return self._run(self.mirrors.version(serial), monitor)  # type: ignore[no-any-return]
        try:
            with monitor.slow_step():
                return self.log.read(serial)
        except (FileNotFoundError, Vanished):
            raise LookupError(serial) from None

    def in_memory(self, name: str) -> Block | None:
        return rows.block if (rows := self._alive.get(name)) else None

    def block(self, segment: Segment, version: Version, monitor: Monitor) -> Block:
        """Of a small segment."""
        if (block := self.in_memory(segment.name)) is not None:
            return block
        if self.log is None:
            return self._run(self.mirrors.read(segment.name), monitor)  # type: ignore[no-any-return]
        return self.log.contents(segment, version.schema).read(0, segment.n_rows, monitor)

    def hold(self, segment: Segment, blocks: Iterable[Block], monitor: Any) -> _Rows:
        rows = self._alive[segment.name] = _Rows()
        if segment.nbytes <= policy.SMALL_BYTES:
            rows.block = Block.concatenate(list(blocks))
            return rows
        spec, waiting, shard = self._plan(segment, monitor), list[Block](), 0
        self._run(self._link.call_catalog("define", spec), monitor)
        remote = RemoteRows(spec, self._link.scheduler, self._link.limits, link=self._link)
        for block in blocks:
            waiting.append(block)
            while shard < spec.n_shards and sum(map(len, waiting)) >= (
                size := len(range(*spec.span(shard)))
            ):
                with monitor.slow_step():
                    joined = Block.concatenate(waiting)
                remote.store({shard: joined[:size]}, monitor)
                waiting, shard = [joined[size:]], shard + 1
        self._await(spec, monitor)
        return rows

    def _plan(self, segment: Segment, monitor: Monitor) -> Spec:
        spec, index = self.spec, uuid.uuid4().hex
        n_workers = self._run(self.catalog("begin_segment", segment.name, index), monitor)
        if isinstance(n_workers, Readiness):
            raise failure(n_workers, self._link.limits)
        rows, count = spec.rows, segment.n_rows
        described = Description((count,), rows.shape[0], rows.dtype, None, stored=rows.stored)
        described = described.sized(segment.nbytes, count)
        planned = sharding.plan(
            index, spec.metric, described, spec.device, spec.replicas, n_workers
        )
        self._sharded[segment.name] = planned
        return planned

    def _await(self, spec: Spec, monitor: Monitor) -> None:
        limits = self._link.limits
        state: Readiness = self._run(self._link.call_catalog("ready", spec.id, limits), monitor)
        if state.fault:
            raise failure(state, limits)
        if state.missing:  # Its rows have passed, so the whole has to begin again.
            raise Fault(Kind.CRASHED, phase="store", shards=state.missing)

    def adopt(
        self, spec: Spec, segment: Segment, draft: Draft | None, monitor: Any
    ) -> tuple[_Rows, Sequence[SavedShard]]:
        """Take rows that a caller has fitted as a segment."""
        rows = self._alive[segment.name] = _Rows()
        self._sharded[segment.name] = spec
        self._run(self.catalog("adopt", segment.name, spec.id), monitor)
        remote = RemoteRows(spec, self._link.scheduler, self._link.limits, link=self._link)
        return rows, files.write(remote, monitor, draft) if draft else ()

    def commit(self, state: State, monitor: Monitor) -> str:
        version = state.version
        if self.log is None:
            self._run(self.mirrors.commit(version, self._small), monitor)
            return version.stamp
        for segment in version.segments:
            if (spec := self._sharded.get(segment.name)) and segment.name not in self._on_file:
                excerpts = sharding.excerpts(self.log.contents(segment, version.schema), spec)
                self._run(self._link.call_catalog("saved", spec.id, excerpts), monitor)
                self._on_file.add(segment.name)
        with monitor.slow_step():
            return self.log.commit(version)

    def _small(self, version: Version) -> dict[str, Block | None]:
        return {
            s.name: self.in_memory(s.name) for s in version.segments if s.name not in self._sharded
        }

    def _pinned(self, serials: Iterable[int], monitor: Monitor) -> list[Version]:
        found = []
        for serial in serials:
            with suppress(LookupError):
                found.append(self.version(serial, monitor))
        return found

    def tidy(self, kept: Sequence[Version], monitor: Monitor) -> bool:
        """A large segment goes once two rounds have found no use for it."""
        newest = max(kept, key=lambda version: version.serial).serial
        pins = self._run(self.catalog("attend", self.head(kept[0]), ()), monitor)
        kept = [*kept, *self._pinned(pins, monitor)]
        used = {segment.name for version in kept for segment in version.segments}
        unneeded = self._sharded.copy().keys() - used - set(self._alive.keys())
        retired, self._unneeded = unneeded & self._unneeded, unneeded - self._unneeded
        if retired:
            self._run(self.catalog("attend", None, retired), monitor)
        for name in retired:
            del self._sharded[name]
            self._on_file.discard(name)
        serials = {version.serial for version in kept}
        for serial in [s for s in list(self._versions) if s < newest and s not in serials]:
            del self._versions[serial]
        if self.log is None:
            self._run(self.mirrors.sweep(kept), monitor)
        else:
            with monitor.slow_step():
                self.log.sweep(kept)
        return bool(self._unneeded) or any(serial < newest for serial in pins)
