"""The scheduler's side of the indexes that change: what callers and writers ask of it."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mgknn.cluster.protocol import sharding
from mgknn.cluster.protocol.catalog_keys import lease_key
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.logs import UNWRITTEN_FOR, Head, log_id
from mgknn.cluster.protocol.readiness import Readiness, no_workers
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.scheduler.appointments import Appointments
from mgknn.cluster.scheduler.events import Events
from mgknn.cluster.scheduler.fits import Fits, find
from mgknn.cluster.scheduler.lifetimes import SCHEDULER, Lifetimes
from mgknn.cluster.scheduler.log import Log, Pin
from mgknn.cluster.scheduler.names import Names
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.cluster.scheduler.watchdog import Watchdog, until
from mgknn.errors import ClusterError, DataLostError
from mgknn.live.snapshot import first_version
from mgknn.storage.contents import Header


class Logs:
    """Owns the changes to each `Log`, but for its writer.

    A large segment is an index in the catalog like any other, which stays while a log has it.
    """

    def __init__(
        self,
        scheduler: Any,
        state: ClusterState,
        lifetimes: Lifetimes,
        watchdog: Watchdog,
        events: Events,
        fits: Fits,
        names: Names,
        disown: Callable[[str], None],
    ) -> None:
        self._scheduler, self._state, self._lifetimes = scheduler, state, lifetimes
        self._watchdog, self._fits, self._names, self._disown = watchdog, fits, names, disown
        self._events = events
        self.appointments = Appointments(scheduler, state, watchdog, events)
        #: For each fitted index that is beginning to change, the wait until every handle knows.
        self._announcing: dict[str, asyncio.Future[Any]] = {}
        self._released_early: deque[str] = deque(maxlen=4096)

    def _find(self, index: str) -> Log:
        return self._state.logs[find(self._state, index).id]

    # From callers.

    async def open_log(self, index: str, header: Header, owns: bool) -> Spec | Exception:
        """Have the index take writes. Returns what it goes by from now on, once it has a writer."""
        state, entry = self._state, find(self._state, self._state.current(index))
        if entry.id not in state.logs:
            self._begin(entry.spec, header)
        log = state.logs[state.current(index)]
        log.claimed |= owns
        return (
            error
            if isinstance(error := await self.writer(log.spec.id, None), Exception)
            else log.spec
        )

    def _begin(self, spec: Spec, header: Header) -> None:
        state, now, fitted = self._state, time.monotonic(), spec.id
        if not spec.n_shards:
            state.finish(state.entries[spec.id], now)
            state.logs[spec.id] = Log(
                spec, header, None if spec.origin else first_version(header, spec.id)
            )
            return
        spec = sharding.plan_log(log_id(fitted), header, spec.device, spec.replicas)
        entry = state.reserve(spec.id, state.entries[fitted].allows_kills)
        entry.n_workers, entry.tally = state.entries[fitted].n_workers, state.entries[fitted].tally
        state.define(entry, spec, (), now)
        state.finish(entry, now)
        state.logs[spec.id] = Log(
            spec, header, first_version(header, fitted), {fitted: fitted}, fitted
        )
        self._lifetimes.inherit(spec.id, fitted)
        waits = [self._names.redirect(fitted, spec.id), asyncio.sleep(UNWRITTEN_FOR)]
        self._announcing[spec.id] = announcing = asyncio.gather(*waits)
        announcing.add_done_callback(lambda _: self._announcing.pop(spec.id))

    async def log_of(self, index: str, owns: bool) -> Spec | None:
        """What a fitted index goes by, if it has been written to."""
        if log := self._state.logs.get(self._state.current(index)):
            log.claimed |= owns
        return log.spec if log else None

    async def writer(self, index: str, fault: Fault | None) -> str | Exception:
        """Its address. `fault` ended the caller's last attempt."""
        if announcing := self._announcing.get(index):  # No write returns before every handle knows.
            await asyncio.shield(announcing)
        state, log = self._state, self._find(index)
        if fault and log.writer and log.writer[1] == fault.worker:
            epoch = log.epoch
            await self._watchdog.fresh_reports(state.limits.stall)
            if (
                fault.kind is Kind.MOVED
                and log.epoch == epoch
                and await self.refreshed(log) is None
            ):
                self.appointments.replace(log)

        def settled() -> bool:
            if index in state.logs and not log.has_writer(state.members):
                self.appointments.review(log, time.monotonic())
            return index not in state.logs or log.hopeless or log.has_writer(state.members)

        # One that is reading the folder may take long, and is watched as any work is.
        while not settled():
            await until(settled, state.limits.recovery)
            if not (settled() or self.appointments.opening(log)):
                break
        self._find(index)
        if log.writer and log.has_writer(state.members):
            return log.writer[1]
        if log.mirrors and not any(key in state.members for key in log.mirrors):
            return DataLostError(
                "Every copy of the index's writes is gone with the workers that held it. Build it "
                "again: with a folder, or with more replicas if workers often leave."
            )
        return log.error or ClusterError(no_workers(state.limits))

    async def refreshed(self, log: Log) -> Head | None:
        """As the writer has it now; None if that does not say."""
        with suppress(Fault):
            if log.writer and log.has_writer(self._state.members):
                head: Head = (await self.appointments.call(log, log.writer[1], "head", None))[0]
                log.head = head
                return head
        return None

    async def pin(self, index: str, serial: int, pin: str, client: str) -> None:
        """Keep that version, and the index, until `pin` is released and no graph needs it."""
        gone = pin in self._released_early or client not in self._scheduler.clients
        self._find(index).pins[pin] = Pin(serial, client, time.monotonic() if gone else None)

    def release(self, index: str, pin: str, until: float) -> bool:
        """Returns whether it was a pin."""
        if known := (log := self._state.logs.get(index)) and log.pins.get(pin):
            known.expires = until
        else:
            self._released_early.append(pin)
        return bool(known)

    def client_left(self, client: str, now: float) -> None:
        for log in self._state.logs.values():
            for pin in log.pins.values():
                pin.expires = now if pin.client == client else pin.expires

    def tick(self, now: float) -> None:
        for log in self._state.logs.values():
            for name, pin in list(log.pins.items()):
                if (
                    pin.expires
                    and pin.expires < now
                    and lease_key(name) not in self._scheduler.tasks
                ):
                    del log.pins[name]
            self.appointments.review(log, now)

    def forget(self, index: str) -> None:
        if log := self._state.logs.pop(index, None):
            self.appointments.cancel(log)
            for segment in {*log.segments.values(), log.fitted}:
                life = self._lifetimes.of.get(segment)
                if life and (life.expires is not None or segment == log.fitted):
                    self._disown(segment)

    # From writers.

    async def as_writer(self, index: str, epoch: int, op: str, *arguments: Any) -> Any:
        """False if there has been a later writer."""
        if (log := self._state.logs.get(index)) is None or log.epoch != epoch:
            return False
        return await getattr(self, f"_{op}")(log, *arguments)

    async def _attend(self, log: Log, head: Head | None, retired: Collection[str]) -> set[int]:
        """Returns the serials that are pinned."""
        if head and (log.head is None or head.serial > log.head.serial):
            log.head = head
        for name in log.segments.keys() & retired:
            del log.segments[name]
        return {pin.serial for pin in log.pins.values()}

    async def _ousted(self, log: Log) -> None:
        if not log.ousted:
            log.ousted, entry = True, self._state.entries[log.spec.id]
            message = f"another writer has taken {log.spec.origin}; this index takes no more writes"
            self._events.record("ousted", message, [entry])

    async def _begin_segment(self, log: Log, name: str, index: str) -> int | Readiness:
        log.segments[name], kills = index, self._state.entries[log.spec.id].allows_kills
        try:
            return await self._fits.reserve(
                index, SCHEDULER, replace(self._state.limits, kill=kills)
            )
        finally:
            self._lifetimes.disown(index, time.monotonic())

    async def _adopt(self, log: Log, name: str, index: str) -> None:
        log.segments[name] = find(self._state, index).id

    async def _mirrors(self, log: Log, failed: Sequence[Fault]) -> dict[str, str | None]:
        """Those that should have the log, with their addresses. Some have `failed` to take it."""
        wanted = log.wanted_mirrors(log.appointed, self._state.members, {f.worker for f in failed})
        return {member.key: member.address for member in wanted}

    async def _mirrored(self, log: Log, members: Sequence[str]) -> None:
        log.mirrors = tuple(members)
