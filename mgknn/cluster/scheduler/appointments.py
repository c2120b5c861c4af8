"""Seeing to it that each index that changes has one writer."""

from __future__ import annotations

import asyncio
from collections import Counter
from contextlib import suppress
from typing import Any

from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import PAUSE, Fault
from mgknn.cluster.protocol.logs import Appointment
from mgknn.cluster.scheduler.events import Events
from mgknn.cluster.scheduler.log import Log
from mgknn.cluster.scheduler.membership import Member
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.cluster.scheduler.watchdog import Watchdog
from mgknn.errors import ClusterError
from mgknn.storage.epochs import Ousted


class Appointments:
    """Owns the tasks that appoint writers, and that have them mend their mirrors."""

    def __init__(
        self,
        scheduler: Any,
        state: ClusterState,
        watchdog: Watchdog,
        events: Events,
    ) -> None:
        self._scheduler, self._state, self._watchdog = scheduler, state, watchdog
        self._events, self._opening = events, set[Log]()
        self._appointing: dict[Log, asyncio.Future[None]] = {}
        self._tasks: set[asyncio.Future[None]] = set()

    def review(self, log: Log, now: float) -> None:
        members = self._state.members
        if log in self._appointing or log.hopeless:
            return
        if not (log.writer and log.has_writer(members)):
            return self.replace(log)
        wanted = {member.key for member in log.wanted_mirrors(log.writer[0], members)}
        if not log.spec.origin and wanted != {*log.mirrors} and now >= log.mend_at:
            log.mend_at = now + self._state.limits.stall
            calls.in_background(self._mend(log, log.writer[1]), self._tasks)
        elif members[log.writer[0]].leaving and not log.candidates(members, Counter())[0].leaving:
            self.replace(log)

    async def _mend(self, log: Log, address: str) -> None:
        before = log.mirrors
        with suppress(Fault):
            await self.call(log, address, "mend")
        if log.mirrors != before:
            log.mend_at = 0.0

    async def call(self, log: Log, address: str, op: str, *arguments: object) -> Any:
        channel = Channel(
            self._scheduler, address, self._state.limits, connect=min(2, self._state.limits.stall)
        )
        return await channel.call("writer", log.spec.id, op, *arguments)

    def replace(self, log: Log) -> None:
        if log not in self._appointing:
            had, log.writer = log.writer, None
            task = self._appointing[log] = calls.in_background(self._appoint(log, had), self._tasks)
            task.add_done_callback(lambda _: self._appointing.pop(log))

    def opening(self, log: Log) -> bool:
        """Whether a worker is at it, and none has failed."""
        return log in self._opening and log.error is None

    def cancel(self, log: Log) -> None:
        if task := self._appointing.get(log):
            task.cancel()

    def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()

    async def _appoint(self, log: Log, had: tuple[str, str] | None) -> None:
        """Each in turn, for as long as it takes. Callers have their own limits."""
        state, tried = self._state, set[str | None]()
        while not log.hopeless:
            load = Counter(each.writer[0] for each in state.logs.values() if each.writer)
            waiting = [m for m in log.candidates(state.members, load) if m.address not in tried]
            if not waiting:
                await asyncio.sleep(max(PAUSE, state.limits.tick * bool(tried)))
                tried.clear()
                continue
            member, address = waiting[0], waiting[0].address or ""
            tried.add(address)
            if await self._try(log, member, address):
                log.writer, log.error = (member.key, address), None
                if had:
                    message = f"worker {address} takes over as the writer"
                    self._events.record("writer", message, [state.entries[log.spec.id]])
                return

    async def _try(self, log: Log, member: Member, address: str) -> bool:
        state, first = self._state, not log.epoch
        state.next_writer(log)
        log.appointed = member.key
        if not first:  # The last one stops answering, or its word lapses.
            await self._watchdog.fence()
        for name, index in list(log.segments.items()):
            if index not in state.entries or not state.entries[index].ready:
                del log.segments[name]
        sharded = {name: state.entries[index].spec for name, index in log.segments.items()}
        start = None if log.mirrors else log.first
        order = Appointment(
            log.spec, log.header, log.epoch, state.limits, sharded, bool(log.head), start
        )
        try:
            self._opening.add(log)
            reply = await Channel(self._scheduler, address, state.limits).call("appoint", order)
        except Fault as fault:
            log.error = ClusterError(f"No worker could be the index's writer; last, {fault}")
            return False
        finally:
            self._opening.discard(log)
        if isinstance(reply, Exception):
            wrong = log.head is None and not isinstance(reply, ClusterError)
            log.error, log.hopeless = reply, wrong or isinstance(reply, Ousted)
            return False
        log.head = reply
        return True
