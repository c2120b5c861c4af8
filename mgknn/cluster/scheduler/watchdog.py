"""The scheduler's one conversation with each worker: orders out, a report back, and eviction."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mgknn.cluster.protocol import entry_points
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import CRASH_BUDGET, Fault, Kind
from mgknn.cluster.protocol.messages import RESTORE, Report
from mgknn.cluster.scheduler.killing import reason_to_kill
from mgknn.cluster.scheduler.roster import Roster, Seat
from mgknn.settings import Limits

logger = logging.getLogger("mgknn")

#: Seconds between reports from a worker that has orders to carry out.
POLL = 0.02


class Watchdog:
    def __init__(self, scheduler: Any, roster: Roster) -> None:
        self._scheduler, self._roster = scheduler, roster
        self._watches: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._kills: list[tuple[float, str]] = []
        self.limits = Limits.current()
        #: How often each action has been recorded.
        self.counts: Counter[str] = Counter()

    def record(self, action: str, message: str, indexes: Iterable[str] | None = None) -> None:
        """One log line, one Dask event, and an entry in the status of the indexes it concerns."""
        event = {"time": time.time(), "action": action, "message": message}
        entries = self._roster.entries
        concerned = [entries[index] for index in (entries if indexes is None else indexes)]
        if concerned:
            logger.log(
                logging.INFO if action == "repair" else logging.WARNING, "mgknn: %s", message
            )
            self._scheduler.log_event("mgknn", event)
            self.counts[action] += 1
        for entry in concerned:
            entry.events.append(event)

    def replan(self, *, wake: bool = True) -> None:
        self._roster.replan(time.monotonic(), self.limits)
        if wake:
            self.wake()

    def wake(self) -> None:
        for _, event in self._watches.values():
            event.set()

    def joined(self, address: str) -> None:
        worker, now = self._scheduler.workers.get(address), time.monotonic()
        if worker is None or address in self._watches:
            return
        key = worker.nanny or address
        seat = self._roster.seats.setdefault(key, Seat(key, worker.host, worker.nanny or None))
        seat.address, seat.down_since, seat.trouble, seat.leaving = address, now, None, False
        event = asyncio.Event()
        self._watches[address] = asyncio.create_task(self._watch(seat, address, event)), event
        self.replan()

    def left(self, address: str) -> None:
        if address in self._watches:
            self._watches.pop(address)[0].cancel()
        seat = self._roster.seat_at(address)
        if seat is None or seat.address != address:
            return
        unfinished, seat.building = seat.building & self._roster.entries.keys(), set()
        for index in unfinished:
            strikes = self._roster.entries[index].strikes
            strikes[seat.key] += 1
            if strikes[seat.key] >= CRASH_BUDGET:
                self._bar(seat, index, Fault(Kind.CRASHED, address, "load"))
        if not seat.leaving and self._scheduler.status.name == "running":
            self.record("lost", f"worker {address} is gone; other copies take over")
        seat.address, seat.down_since = None, time.monotonic()
        seat.report = replace(seat.report, stamp=0.0, serving=frozenset())
        self.replan()

    def close(self) -> None:
        for task, _ in self._watches.values():
            task.cancel()
        self._watches.clear()

    async def _watch(self, seat: Seat, address: str, wake: asyncio.Event) -> None:
        wanted_until = 0.0
        while True:
            wake.clear()
            if self._roster.entries:
                # A fit that was stopped can go on writing for a while, and that has to go too.
                wanted_until = time.monotonic() + self.limits.recovery
            if time.monotonic() > wanted_until and not seat.report.indexes:
                await wake.wait()
                continue
            busy = False
            try:
                await self._check_on(seat, address)
                orders = self._roster.orders(seat)
                busy = seat.up and bool(orders.building or orders.drop or orders.forget)
            except Exception:
                logger.exception("mgknn: could not check on worker %s", address)
            await asyncio.sleep(POLL)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if busy else 2 * self.limits.tick):
                    await wake.wait()

    async def _check_on(self, seat: Seat, address: str) -> None:
        limits, asked, poisoned = self.limits, time.monotonic(), False
        try:
            if not seat.report.stamp:
                await Channel(self._scheduler, address, limits).run(
                    entry_points.ENROL_WORKER, limits
                )
            orders, channel = self._roster.orders(seat), Channel(self._scheduler, address, limits)
            if seat.report.stamp:
                seat.building |= orders.building
            report: Report = await channel.call("sync", orders, seat.report.stamp, limits)
            self._reported(seat, report, asked)
            trouble = report.trouble
            poisoned = trouble is not None and trouble.kind is Kind.CRASHED
        except Fault as fault:
            trouble = fault
        self._note_health(seat, trouble and trouble.located(address), poisoned)
        if trouble and (poisoned or trouble.kind in (Kind.SILENT, Kind.STALLED)):
            await self._consider_killing(seat, address, poisoned)

    def _reported(self, seat: Seat, report: Report, asked: float) -> None:
        before, seat.report, seat.asked = seat.report, report, asked
        for index, fault in report.failures.items():
            if fault.worker == seat.address and fault.kind in (Kind.RAISED, Kind.REFUSED):
                (self._note_unreadable if fault.phase == RESTORE else self._bar)(seat, index, fault)
            elif entry := self._roster.entries.get(index):
                # Its source failed. Others are tried, until that has gone on for too long.
                since = entry.starved.setdefault(seat.key, asked)
                if asked - since > self.limits.recovery:
                    self._bar(seat, index, fault)
        for index, shard in sorted(report.held - before.held):
            if entry := self._roster.entries.get(index):
                entry.starved.pop(seat.key, None)
            if entry and entry.ready and before.stamp:
                how = "reloaded from its files on" if shard in entry.readers else "copied to"
                self.record("repair", f"shard {shard} was {how} worker {seat.address}", [index])
        if report.failures or (before.held, before.serving) != (report.held, report.serving):
            self.replan()
        if seat.up:  # Until then it is given no files to read.
            seat.building = self._roster.orders(seat).building
            for index in self._roster.entries.keys() - seat.building:
                self._roster.entries[index].strikes.pop(seat.key, None)
                self._roster.entries[index].starved.pop(seat.key, None)

    def _bar(self, seat: Seat, index: str, fault: Fault) -> None:
        if entry := self._roster.entries.get(index):
            entry.barred[seat.key] = time.monotonic() + self.limits.recovery, fault
            self.record(
                "bar", f"worker {seat.address} is passed over for now: {fault.cause}", [index]
            )

    def _note_unreadable(self, seat: Seat, index: str, fault: Fault) -> None:
        """Unlike a bar, this leaves the seat its copies, and lets it take more from others."""
        if entry := self._roster.entries.get(index):
            entry.unreadable[seat.key] = time.monotonic() + self.limits.stall, fault
            cause = fault.gist
            self.record("bar", f"worker {seat.address} cannot read the files. {cause}", [index])

    def _note_health(self, seat: Seat, trouble: Fault | None, poisoned: bool) -> None:
        # A worker that has died is announced when Dask removes it, a moment from now.
        dead = trouble and trouble.kind in (Kind.UNREACHABLE, Kind.CRASHED) and not poisoned
        if trouble and not dead and seat.evicted != seat.address:
            seat.evicted = seat.address
            self.record("evict", f"{trouble.headline}; routing around it")
        if seat.trouble and not trouble:
            self.record("return", f"worker {seat.address} is responding again")
        seat.trouble, seat.evicted = trouble, seat.evicted if trouble else None
        if seat.up == bool(trouble):
            seat.down_since = time.monotonic() if trouble else None
            self.replan()

    async def _consider_killing(self, seat: Seat, address: str, poisoned: bool) -> None:
        entries = self._roster.entries.values()
        allowed = bool(entries) and all(entry.allows_kills for entry in entries)
        limits = replace(self.limits, kill=self.limits.kill and allowed)
        if seat.nanny is None or not limits.kill:
            return
        with suppress(Fault):
            look = await Channel(self._scheduler, seat.nanny, limits).run(
                entry_points.LOOK_AT_WORKER, address, limits
            )
            now = time.monotonic()
            self._kills = [kill for kill in self._kills if now - kill[0] < limits.busy]
            silent_for = now - (seat.down_since or now)
            recent = sum(key == seat.key for _, key in self._kills)
            if reason := reason_to_kill(look, poisoned, silent_for, recent, limits):
                self._kills.append((now, seat.key))
                self.record("kill", f"killing worker {address}, because {reason}")
                await Channel(self._scheduler, seat.nanny, limits).run(
                    entry_points.KILL_WORKER, address
                )
