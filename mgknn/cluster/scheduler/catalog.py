"""The scheduler plugin: it knows every index, and answers clients' and workers' questions."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from typing import Any

from distributed import SchedulerPlugin

from mgknn.cluster.protocol import calls, checkup, dask_internals
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import PAUSED, RELEASE, Readiness, Route, Spec, lease_key
from mgknn.cluster.scheduler import prometheus
from mgknn.cluster.scheduler.names import Names
from mgknn.cluster.scheduler.roster import Entry, Roster
from mgknn.cluster.scheduler.watchdog import POLL, Watchdog
from mgknn.errors import CLOSED
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt

#: The owner of the indexes that the scheduler loads for itself.
SCHEDULER = ""


class Catalog(SchedulerPlugin):
    async def start(self, scheduler: Any) -> None:
        if hasattr(self, "_scheduler"):  # Dask starts a plugin again if a preload added it.
            return
        self._scheduler, self._roster = scheduler, Roster()
        self._watchdog = Watchdog(scheduler, self._roster)
        self._one_suspect = asyncio.Lock()
        offered: list[Any] = [self.reserve, self.define, self.ready, self.outage, self.route]
        offered += [self.relay, self.status, self.drop, self.leave, self.saved, self.examine]
        self.names = names = Names(scheduler, self._roster, self._fresh_reports)
        offered += [names.publish, names.unpublish, names.published, names.hold, names.overview]
        self._exporter = prometheus.export(scheduler, self._roster, self._watchdog.counts)
        dask_internals.add_handlers(scheduler, calls.handlers({f.__name__: f for f in offered}))
        dask_internals.add_stream_handler(scheduler, RELEASE, self.release)
        dask_internals.surround_retirement(scheduler, self.leave, self._stay)
        dask_internals.spare_restarting_workers(scheduler)
        entries = self._roster.entries.values()
        dask_internals.keep_workers(
            scheduler, lambda: max((e.n_workers for e in entries), default=0)
        )
        for address in scheduler.workers:
            self._watchdog.joined(address)
        self._housekeeping = asyncio.create_task(self._keep_house())

    async def before_close(self) -> None:
        self._housekeeping.cancel()
        self._watchdog.close()
        self._exporter.close()

    def add_worker(self, scheduler: Any, worker: str) -> None:
        self._watchdog.joined(worker)

    def remove_worker(self, scheduler: Any, worker: str, **_: Any) -> None:
        self._watchdog.left(worker)
        dask_internals.forget_dead_workers(scheduler)

    def remove_client(self, scheduler: Any, client: str) -> None:
        for entry in self._roster.entries.values():
            entry.holds = {hold: whose for hold, whose in entry.holds.items() if whose != client}
        self._disown([i for i, entry in self._roster.entries.items() if entry.owner == client])

    def _disown(self, indexes: list[str]) -> None:
        """One that has been published stays until it has no name and no caller."""
        entries = self._roster.entries
        for index in indexes:
            self.release(index, grace=0.0)
        self._forget([index for index in indexes if index in entries and not entries[index].shared])

    def _forget(self, indexes: list[str]) -> None:
        for index in indexes:
            self._roster.entries.pop(index, None)
        self._watchdog.replan(wake=bool(indexes))

    def release(self, index: str, grace: float, hold: str | None = None, **_: Any) -> None:
        """The owner lets go of `index`, or else an attached caller of its `hold`."""
        for key, entry in self._roster.entries.items():
            if (entry.holds.pop(hold, None) and entry.expires) if hold else key == index:
                entry.expires = max(entry.expires or 0, time.monotonic() + grace)

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(self._watchdog.limits.tick)
            with suppress(ValueError):  # A bad setting is reported to the next fit.
                self._watchdog.limits = Limits.current()
            released = self._roster.expired(time.monotonic())
            self._forget(
                [index for index in released if lease_key(index) not in self._scheduler.tasks]
            )

    def _entry(self, index: str) -> Entry:
        if index not in self._roster.entries:
            also = "Or the client that fitted it has gone, or it is on another cluster."
            raise Fault(Kind.REFUSED, detail=f"{CLOSED} ({also})")
        return self._roster.entries[index]

    async def _until(self, condition: Callable[[], object], seconds: float = float("inf")) -> None:
        end = time.monotonic() + seconds
        while not condition() and time.monotonic() < end:
            await asyncio.sleep(POLL / 2)

    async def _fresh_reports(self, seconds: float) -> None:
        """Wait for news from each worker that is not known to be in trouble."""
        now, seats = time.monotonic(), self._roster.seats.values()
        self._watchdog.wake()
        await self._until(
            lambda: all(s.asked >= now or s.trouble or not s.address for s in seats), seconds
        )

    async def reserve(self, index: str, owner: str, limits: Limits) -> int | Readiness:
        """Begin a fit, and return the number of workers that it can count on."""
        try:
            self._watchdog.limits = Limits.current()
        except ValueError as error:
            raise Fault(Kind.REFUSED, detail=f"On the scheduler: {error}") from None
        if owner != SCHEDULER and owner not in self._scheduler.clients:
            raise Fault(Kind.REFUSED, detail="The client is no longer connected to the scheduler.")
        entry = self._roster.entries[index] = Entry(owner, limits.kill)
        seats = self._roster.seats.values()
        for seat in seats:
            if seat.trouble and seat.trouble.kind is Kind.RAISED:
                seat.trouble = None  # The cause may have been mended since an earlier fit.
        await self._fresh_reports(limits.recovery)
        await self._until(
            lambda: any(s.up for s in seats) or self._common_exception(), limits.recovery
        )
        if not any(seat.up for seat in seats):
            return Readiness(fault=self._common_exception() or Fault(Kind.UNREACHABLE))
        entry.n_workers = max(1, sum(not (seat.trouble or seat.leaving) for seat in seats))
        return entry.n_workers

    def _common_exception(self) -> Fault | None:
        """What was raised, if no worker could start the plugin (mgknn is not installed, say)."""
        faults = [seat.trouble for seat in self._roster.seats.values()]
        return faults[0] if faults and all(f and f.kind is Kind.RAISED for f in faults) else None

    async def define(self, spec: Spec, origin: Sequence[Excerpt] = ()) -> None:
        """With an `origin`, the workers read the shards from files."""
        entry = self._entry(spec.id)
        entry.spec, entry.origin = spec, origin
        self._watchdog.replan()

    async def saved(self, index: str, origin: Sequence[Excerpt]) -> None:
        """The index has been saved over the files that it came from."""
        entry = self._entry(index)
        entry.origin, entry.unreadable = origin, {}
        self._watchdog.replan()

    def is_stranded(self, index: str) -> bool:
        """Whether a shard has no copy within reach, and its files could not be read either."""
        unreadable = bool(self._entry(index).unreadable)
        return unreadable and self._roster.status(index)["state"] == "unavailable"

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

    async def outage(self) -> tuple[bool, list[str], Fault | None]:
        """Whether any worker can run tasks; the paused ones; the trouble of one that is not up."""
        seats, paused = self._roster.seats.values(), self._paused()
        any_able = any(seat.up and seat.address not in paused for seat in seats)
        return any_able, paused, next((seat.trouble for seat in seats if seat.trouble), None)

    def _paused(self) -> list[str]:
        return [w for w in self._scheduler.workers if dask_internals.is_paused(self._scheduler, w)]

    async def ready(self, index: str, limits: Limits) -> Readiness:
        """Wait until the workers that are up have made their copies and loaded their shards."""
        await self._fresh_reports(limits.recovery)
        roster, seats, staffed = self._roster, self._roster.seats.values(), time.monotonic()
        while True:
            entry = self._entry(index)
            faults = [fault for _, fault in entry.barred.values()]
            refusals = [fault for fault in faults if fault.kind is Kind.REFUSED]
            if refusals or (faults and not any(entry.placement)):
                return Readiness(fault=(refusals or faults)[0])
            shards = range(len(entry.placement))
            missing = tuple(shard for shard in shards if not roster.holders((index, shard)))
            if missing and not entry.origin:
                return Readiness(missing)
            if not missing or entry.readers:
                staffed = time.monotonic()
            elif entry.unreadable:
                return Readiness(fault=next(iter(entry.unreadable.values()))[1])
            elif time.monotonic() - staffed > limits.recovery:
                return Readiness(fault=Fault(Kind.UNREACHABLE))
            if not (missing or any(s.up and index in roster.orders(s).building for s in seats)):
                entry.ready = True
                notes = [(seat.address, seat.report.warnings.get(index)) for seat in seats]
                notes += [(address, PAUSED) for address in self._paused()]
                return Readiness(warnings=tuple(f"Worker {w}: {note}" for w, note in notes if note))
            await asyncio.sleep(POLL / 2)

    async def route(self, index: str, fault: Fault | None) -> Route:
        """`fault` ended the caller's last attempt."""
        self._entry(index)
        if fault is not None:
            self._watchdog.record("retry", f"an attempt failed: {fault.headline}", [index])
            seat = self._roster.seat_at(fault.worker)
            if seat and fault.kind in (Kind.SILENT, Kind.STALLED, Kind.UNREACHABLE, Kind.CRASHED):
                seat.suspected = time.monotonic()
            self._watchdog.wake()
        return self._roster.route(index, time.monotonic())

    async def relay(
        self, address: str, limits: Limits, connect: float, alone: bool, op: str, *arguments: object
    ) -> Any:
        """Call a worker for a caller that cannot reach it, or whose query has to run `alone`."""
        async with self._one_suspect if alone else nullcontext():
            if address not in self._scheduler.workers:
                raise Fault(Kind.UNREACHABLE, address)
            return await Channel(self._scheduler, address, limits, connect=connect).call(
                op, *arguments
            )

    async def status(self, index: str) -> dict[str, Any]:
        await self._fresh_reports(1)
        self._entry(index)
        status = self._roster.status(index)
        for address in self._paused():
            if (worker := status["workers"].get(address)) and worker["state"] == "up":
                worker["state"] = "paused"
        return status

    async def drop(self, index: str) -> None:
        """Returns once the workers that are up have freed it, unless it has been published."""
        await self._fresh_reports(1)
        self._disown([index])
        if index in self._roster.entries:
            return
        seats = self._roster.seats.values()
        await self._until(
            lambda: not any(seat.up and index in seat.report.indexes for seat in seats),
            self._watchdog.limits.stall,
        )

    async def leave(self, address: str) -> None:
        """Returns once the seat holds no last copy, or nobody can take one."""
        if seat := self._roster.seat_at(address):
            seat.leaving = True
            self._watchdog.replan()
            seats, copies, end = self._roster.seats.values(), -1, 0.0
            while seat.up and self._roster.last_copies_on(seat):
                if copies != (copies := sum(len(each.report.held) for each in seats)):
                    end = time.monotonic() + self._watchdog.limits.busy
                if time.monotonic() > end:
                    return self._watchdog.record(
                        "lost", f"worker {address} leaves with last copies"
                    )
                await asyncio.sleep(POLL)

    def _stay(self, address: str) -> None:
        if seat := self._roster.seat_at(address):
            seat.leaving = False
            self._watchdog.replan()
