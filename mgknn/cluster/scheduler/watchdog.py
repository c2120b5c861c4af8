"""The scheduler's one conversation with each worker: orders out, a report back, and kills."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mgknn.cluster.protocol import entry_points
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Report
from mgknn.cluster.scheduler.events import Events
from mgknn.cluster.scheduler.killing import reason_to_kill
from mgknn.cluster.scheduler.membership import Member
from mgknn.cluster.scheduler.state import ClusterState

logger = logging.getLogger("mgknn")

#: Seconds between reports from a worker that has orders to carry out.
POLL = 0.02
#: Reports a second from all the others, which leaves the scheduler most of its time.
_MOST_REPORTS = 500


async def until(condition: Callable[[], object], seconds: float) -> None:
    end = time.monotonic() + seconds
    while not condition() and time.monotonic() < end:
        await asyncio.sleep(POLL / 4)


class Watchdog:
    """Owns a task for each worker, the record of kills, and the epoch that workers are told."""

    def __init__(self, scheduler: Any, state: ClusterState, events: Events) -> None:
        self._scheduler, self._state, self._events = scheduler, state, events
        self._watches: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._kills: list[tuple[float, str]] = []
        self.epoch = 0
        state.on_change = self.wake

    def wake(self) -> None:
        for _, event in self._watches.values():
            event.set()

    async def fresh_reports(self, seconds: float) -> None:
        """Wait for news from each worker that is not known to be in trouble."""
        now, members = time.monotonic(), self._state.members.values()
        self.wake()
        await until(
            lambda: all(m.asked >= now or m.trouble or not m.address for m in members), seconds
        )

    def fence(self) -> Awaitable[None]:
        """Begin a new epoch. The wait ends once no worker starts a call by a name as it was.

        A worker that cannot be told stops vouching for names within one stall timeout.
        """
        epoch = self.epoch = self.epoch + 1
        members, stall = self._state.members.values(), self._state.limits.stall

        def fenced(member: Member) -> bool:
            lapsed = time.monotonic() > member.heard + stall
            return member.epoch >= epoch or not member.address or lapsed

        self.wake()
        return until(lambda: all(map(fenced, members)), stall)

    def joined(self, address: str) -> None:
        worker = self._scheduler.workers.get(address)
        if worker is not None and address not in self._watches:
            member = self._state.joined(
                address, worker.host, worker.nanny or None, time.monotonic()
            )
            wake = asyncio.Event()
            self._watches[address] = asyncio.create_task(self._watch(member, address, wake)), wake

    def left(self, address: str) -> None:
        if address in self._watches:
            self._watches.pop(address)[0].cancel()
        if (member := self._state.member_at(address)) and member.address == address:
            running = self._scheduler.status.name == "running"
            self._state.left(member, time.monotonic(), announce=running)

    def close(self) -> None:
        for task, _ in self._watches.values():
            task.cancel()
        self._watches.clear()

    async def _watch(self, member: Member, address: str, wake: asyncio.Event) -> None:
        state, wanted_until = self._state, -math.inf
        while True:
            wake.clear()
            if state.entries:
                # A fit that was stopped can go on writing for a while, and that has to go too.
                wanted_until = time.monotonic() + state.limits.recovery
            if time.monotonic() > wanted_until and not member.holdings:
                await wake.wait()
                continue
            busy = False
            try:
                await self._check_on(member, address)
                orders = state.orders(member)
                busy = member.up and bool(
                    orders.building or orders.drop or orders.unload or orders.forget
                )
            except Exception:
                logger.exception("mgknn: could not check on worker %s", address)
            await asyncio.sleep(POLL)
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if busy else self._interval):
                    await wake.wait()

    @property
    def _interval(self) -> float:
        """Between reports from a worker with nothing to do. Its orders last one stall timeout."""
        limits, spread = self._state.limits, len(self._watches) / _MOST_REPORTS
        return max(2 * limits.tick, min(spread, limits.stall / 5))

    async def _check_on(self, member: Member, address: str) -> None:
        state, limits, asked, poisoned = self._state, self._state.limits, time.monotonic(), False
        try:
            if not member.stamp:
                await Channel(self._scheduler, address, limits).run(
                    entry_points.ENROL_WORKER, limits
                )
            orders, channel = (
                state.send(member, self.epoch),
                Channel(self._scheduler, address, limits),
            )
            report: Report = await channel.call("sync", orders, member.stamp, limits)
            state.reported(member, report, asked, time.monotonic())
            trouble = report.trouble
            poisoned = trouble is not None and trouble.kind is Kind.CRASHED
        except Fault as fault:
            trouble = fault
        state.checked(member, trouble and trouble.located(address), poisoned, time.monotonic())
        if trouble and (poisoned or trouble.kind in (Kind.SILENT, Kind.STALLED)):
            await self._consider_killing(member, address, poisoned)

    async def _consider_killing(self, member: Member, address: str, poisoned: bool) -> None:
        entries = self._state.entries.values()
        allowed = bool(entries) and all(entry.allows_kills for entry in entries)
        limits = replace(self._state.limits, kill=self._state.limits.kill and allowed)
        if member.nanny is None or not limits.kill:
            return
        # A nanny that does not answer is asked again after the next check.
        with suppress(Fault):
            nanny = Channel(self._scheduler, member.nanny, limits)
            look = await nanny.run(entry_points.LOOK_AT_WORKER, address, limits)
            now = time.monotonic()
            self._kills = [kill for kill in self._kills if now - kill[0] < limits.busy]
            silent_for = now - (member.down_since or now)
            recent = sum(key == member.key for _, key in self._kills)
            if reason := reason_to_kill(look, poisoned, silent_for, recent, limits):
                self._kills.append((now, member.key))
                self._events.record("kill", f"killing worker {address}, because {reason}", entries)
                nanny = Channel(self._scheduler, member.nanny, limits)
                await nanny.run(entry_points.KILL_WORKER, address)
