"""The scheduler plugin: it knows every index, and answers clients' and workers' questions."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from distributed import SchedulerPlugin

from mgknn import settings
from mgknn.cluster.protocol import calls, checkup, dask_internals, transports
from mgknn.cluster.protocol.calls import Channel, Service
from mgknn.cluster.protocol.catalog_keys import RELEASE, lease_key
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.logs import log_id
from mgknn.cluster.protocol.messages import Route
from mgknn.cluster.scheduler import overview, prometheus, status
from mgknn.cluster.scheduler.events import Events
from mgknn.cluster.scheduler.fits import Fits, find, paused_workers
from mgknn.cluster.scheduler.folders import Folders
from mgknn.cluster.scheduler.lifetimes import Lifetimes
from mgknn.cluster.scheduler.logs import Logs
from mgknn.cluster.scheduler.membership import Member
from mgknn.cluster.scheduler.names import Names
from mgknn.cluster.scheduler.outages import Outages
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.cluster.scheduler.watchdog import POLL, Watchdog, until
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt

logger = logging.getLogger("mgknn")

_NO_ANSWER = (Kind.SILENT, Kind.STALLED, Kind.UNREACHABLE, Kind.CRASHED)


class Catalog(SchedulerPlugin):
    """Owns the parts of mgknn in the scheduler, and passes Dask's events and the calls to them."""

    async def start(self, scheduler: Any) -> None:
        if hasattr(self, "_scheduler"):  # Dask starts a plugin again if a preload added it.
            return
        self._scheduler, self._events, self.lifetimes = scheduler, Events(scheduler), Lifetimes()
        self.state = state = ClusterState(Limits.current(), self._events.record)
        self._watchdog = Watchdog(scheduler, state, self._events)
        self.fits = fits = Fits(scheduler, state, self.lifetimes, self._watchdog)
        self.names = names = Names(scheduler, state, self.lifetimes, self._watchdog)
        parts = scheduler, state, self.lifetimes, self._watchdog, self._events, fits, names
        self.logs = logs = Logs(*parts, self._disown)
        self.folders = Folders(state, self.lifetimes, fits, names, logs)
        self._outages, self._one_suspect = Outages(scheduler, state), asyncio.Lock()
        self._exporter = prometheus.export(scheduler, state, names, self._events.counts)
        offered: list[Any] = [fits.reserve, fits.admit, fits.define, fits.ready]
        offered += [names.publish, names.unpublish, names.published, names.hold, self.overview]
        offered += [self.route, self.relay, self.status, self.drop, self.leave, self.saved]
        offered += [names.keep, self.examine, self._outages.outage, self.timed_out]
        offered += [logs.open_log, logs.log_of, logs.writer, logs.pin, logs.as_writer]
        offered += [self.folders.serve]
        dask_internals.add_handlers(scheduler, Service({f.__name__: f for f in offered}).handlers)
        dask_internals.add_stream_handler(scheduler, RELEASE, self.release)
        dask_internals.surround_retirement(scheduler, self.leave, self._stay)
        dask_internals.spare_restarting_workers(scheduler)
        transports.make_safe()
        entries = state.entries.values()
        dask_internals.keep_workers(
            scheduler, lambda: max((e.n_workers for e in entries), default=0)
        )
        for address in scheduler.workers:
            self._watchdog.joined(address)
        self._housekeeping = asyncio.create_task(self._keep_house())

    async def before_close(self) -> None:
        self._housekeeping.cancel()
        self.folders.close()
        self.logs.appointments.close()
        self._watchdog.close()
        self._exporter.close()

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._watchdog.joined(worker)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._watchdog.left(worker)
        dask_internals.forget_dead_workers(scheduler)

    def remove_client(self, scheduler: Any, client: str) -> None:
        self.logs.client_left(client, time.monotonic())
        for index in self.lifetimes.client_left(client, time.monotonic()):
            self._disown(index)

    def _disown(self, index: str) -> None:
        """One that has been published stays until it has no name and no caller."""
        self.release(index, grace=0.0)
        if (life := self.lifetimes.of.get(index)) and not (
            life.shared or index in self._segments()
        ):
            self._forget(index)

    def _segments(self) -> set[str]:
        return {index for log in self.state.logs.values() for index in log.segments.values()}

    def _forget(self, index: str) -> None:
        self.lifetimes.end(index)
        self.state.forget(index)
        self.logs.forget(index)

    def release(self, index: str, grace: float, hold: str | None = None, **_: Any) -> None:
        """The owner lets go of `index`, or else an attached caller of its `hold`."""
        until, log = time.monotonic() + grace, self.state.logs.get(log_id(index))
        if hold and not self.logs.release(index, hold, until):
            self.lifetimes.release(hold, until)
        elif not hold:
            self.lifetimes.disown(index, until)
            if log and not log.claimed:  # Its owner has yet to hear of the writes.
                self.lifetimes.disown(log.spec.id, until)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(self.state.limits.tick)
            try:
                self._tick(time.monotonic())
            except Exception:
                logger.exception("mgknn: the catalog's housekeeping failed, and is tried again")

    def _tick(self, now: float) -> None:
        limits, cache_size = self.state.limits, self.state.cache_limit
        with suppress(ValueError):  # A bad setting is reported to the next fit.
            limits, cache_size = Limits.current(), settings.cache_size()
        self.state.tick(now, limits, cache_size)
        self.logs.tick(now)
        expired = self.lifetimes.expired(now, lambda i: self.state.entries[i].searched)
        for index in {*expired} - self._segments() if expired else ():
            pinned = (log := self.state.logs.get(index)) and log.pins
            if not pinned and lease_key(index) not in self._scheduler.tasks:
                self._forget(index)
        self._outages.tick(now)

    async def saved(self, index: str, origin: Sequence[Excerpt]) -> None:
        """The index has been saved over the files that it came from."""
        self.state.read_from(find(self.state, index), origin, time.monotonic())

    def is_stranded(self, index: str) -> bool:
        """Whether a shard has no copy within reach, and its files could not be read either."""
        entry = find(self.state, index)
        return bool(entry.unreadable) and not status.can_answer(entry, self.state.members)

    async def examine(self, limits: Limits) -> dict[str, checkup.Findings | Fault]:
        """For ``mgknn doctor``: what each worker finds, or why it does not say."""

        async def one(address: str) -> Any:
            try:
                channel = Channel(self._scheduler, address, limits, silence=limits.recovery)
                return await channel.run(checkup.examine_in_thread)
            except Fault as fault:
                return fault

        workers = sorted(self._scheduler.workers)
        found = await calls.together([checkup.versions_only(), *map(one, workers)])
        return dict(zip(["scheduler", *workers], found, strict=True))

    async def route(self, index: str, fault: Fault | None) -> Route:
        """`fault` ended the caller's last attempt."""
        entry = find(self.state, index)
        if fault is not None:
            self._events.record("retry", f"an attempt failed: {fault.headline}", [entry])
            if (member := self.state.member_at(fault.worker)) and fault.kind in _NO_ANSWER:
                self.state.suspected(member, time.monotonic())
            self._watchdog.wake()
        return self.state.route(entry, time.monotonic())

    async def relay(
        self, address: str, channel: dict[str, Any], alone: bool, op: str, *arguments: object
    ) -> Any:
        """Call a worker for a caller that cannot reach it, or whose query has to run `alone`."""
        async with self._one_suspect if alone else nullcontext():
            if address not in self._scheduler.workers:
                raise Fault(Kind.UNREACHABLE, address)
            return await Channel(self._scheduler, address, **channel).call(op, *arguments)

    async def status(self, index: str) -> dict[str, Any]:
        await self._watchdog.fresh_reports(1)
        log = self.state.logs.get(index := self.state.current(index))
        head = (await self.logs.refreshed(log) or log.head) if log else None
        found = {**status.whole_status(find(self.state, index), self.state), "head": head}
        for address in paused_workers(self._scheduler):
            if (worker := found["workers"].get(address)) and worker["state"] == "up":
                worker["state"] = "paused"
        return found

    async def overview(self) -> dict[str, Any]:
        await self._watchdog.fresh_reports(1)
        published = {publication.index for publication in self.names.publications.values()}
        await calls.together(
            self.logs.refreshed(self.state.logs[i]) for i in published & self.state.logs.keys()
        )
        indexes = overview.indexes(self.state, self.names)
        return {"workers": len(self._scheduler.workers), "indexes": indexes}

    async def timed_out(self, index: str) -> None:
        if entry := self.state.entries.get(index):
            entry.tally["timeouts"] += 1

    async def drop(self, index: str) -> None:
        """Returns once the workers that are up have freed it, unless it has been published."""
        await self._watchdog.fresh_reports(1)
        before, members = {*self.state.entries}, self.state.members.values()
        for each in dict.fromkeys([self.state.current(index), index]):
            self._disown(each)
        gone = before - self.state.entries.keys()
        await until(
            lambda: all(gone.isdisjoint(member.holdings) for member in members if member.up),
            self.state.limits.stall,
        )

    async def leave(self, address: str) -> None:
        """Returns once the member holds no last copy, or nobody can take one."""
        state = self.state
        if (member := state.member_at(address)) is None:
            return
        state.set_leaving(member, True, time.monotonic())
        copies, end = -1, 0.0
        while member.up and self._needs(member):
            held = (len(h.held) for each in state.members.values() for h in each.holdings.values())
            if copies != (copies := sum(held)):
                end = time.monotonic() + state.limits.busy
            if time.monotonic() > end:
                message = f"worker {address} leaves with last copies"
                return self._events.record("lost", message, state.entries.values())
            await asyncio.sleep(POLL)

    def _needs(self, member: Member) -> bool:
        state, members = self.state, self.state.members
        others = any(each.up and not each.leaving for each in members.values())
        logs = (log.copies(members) for log in state.logs.values() if member.key in log.mirrors)
        return (others and any(all(each.leaving for each in copies) for copies in logs)) or any(
            entry.defined and status.has_last_copies(entry, member, members)
            for entry in state.entries.values()
        )

    def _stay(self, address: str) -> None:
        if member := self.state.member_at(address):
            self.state.set_leaving(member, False, time.monotonic())
