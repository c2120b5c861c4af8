"""The scheduler's side of a fit or a load: finding workers and room, and seeing it into place."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from dask.utils import format_bytes

from mgknn import settings
from mgknn.cluster.protocol import calls, dask_internals
from mgknn.cluster.protocol.calls import Channel
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.readiness import PAUSED, Readiness
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.scheduler.entry import Entry
from mgknn.cluster.scheduler.lifetimes import SCHEDULER, Lifetimes
from mgknn.cluster.scheduler.membership import Member
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.cluster.scheduler.watchdog import POLL, Watchdog, until
from mgknn.errors import CLOSED
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt

#: A share of fewer bytes than this is not worth asking a worker about.
_NEGLIGIBLE = 2**22


def find(state: ClusterState, index: str) -> Entry:
    if index not in state.entries:
        also = "Or the client that fitted it has gone, or it is on another cluster."
        raise Fault(Kind.REFUSED, detail=f"{CLOSED} ({also})")
    return state.entries[index]


def paused_workers(scheduler: Any) -> list[str]:
    return [worker for worker in scheduler.workers if dask_internals.is_paused(scheduler, worker)]


class Fits:
    """The steps of a fit, in their order. It owns nothing."""

    def __init__(
        self, scheduler: Any, state: ClusterState, lifetimes: Lifetimes, watchdog: Watchdog
    ) -> None:
        self._scheduler, self._state = scheduler, state
        self._lifetimes, self._watchdog = lifetimes, watchdog

    async def reserve(self, index: str, owner: str, limits: Limits) -> int | Readiness:
        """Begin a fit, and return the number of workers that it can count on."""
        try:
            self._state.tick(time.monotonic(), Limits.current(), settings.cache_size())
        except ValueError as error:
            raise Fault(Kind.REFUSED, detail=f"On the scheduler: {error}") from None
        if owner != SCHEDULER and owner not in self._scheduler.clients:
            raise Fault(Kind.REFUSED, detail="The client is no longer connected to the scheduler.")
        entry, members = self._state.reserve(index, limits.kill), self._state.members.values()
        self._lifetimes.begin(index, owner)
        await self._watchdog.fresh_reports(limits.recovery)
        await until(lambda: any(m.up for m in members) or self._common_exception(), limits.recovery)
        if not any(member.up for member in members):
            return Readiness(fault=self._common_exception() or Fault(Kind.UNREACHABLE))
        return self._state.count_on(entry)

    def _common_exception(self) -> Fault | None:
        """What was raised, if no worker could start the plugin (mgknn is not installed, say)."""
        faults = [member.trouble for member in self._state.members.values()]
        return faults[0] if faults and all(f and f.kind is Kind.RAISED for f in faults) else None

    async def admit(self, spec: Spec) -> None:
        """Make room among the cached copies. Refuses what would cost a worker its life."""
        entry, state = find(self._state, spec.id), self._state
        others = state.make_room(entry, spec, time.monotonic())
        await until(lambda: not any(other.unloading for other in others), state.limits.stall)
        needed = -(-spec.n_shards // entry.n_workers) * spec.loaded_bytes(on_cpu=True)
        members = [member for member in state.members.values() if member.up and not member.leaving]
        if needed < _NEGLIGIBLE:
            return
        spaces = await calls.together(self._memory_left(member, spec) for member in members)
        for member, left in zip(members, spaces, strict=True):
            # Only now, so that of two fits at once the later counts the earlier.
            if left is not None and needed > (left := max(0, left - self._coming(member))):
                raise Fault(
                    Kind.REFUSED,
                    detail=f"The index does not fit: its {spec.n_rows:,} rows of "
                    f"{format_bytes(spec.n_rows * spec.row_bytes)} need {format_bytes(needed)} on "
                    f"each of {entry.n_workers} CPU workers, but {member.address} has only "
                    f"{format_bytes(left)} left. Raise the workers' memory limit, add workers, or "
                    "close an index.",
                )

    async def _memory_left(self, member: Member, spec: Spec) -> int | None:
        """None on a GPU, to which rows can stream; or if it has a fault for the watchdog."""
        address = member.address or ""
        try:
            left = await Channel(self._scheduler, address, self._state.limits).call(
                "memory", spec.device
            )
        except Fault:
            return None
        worker = self._scheduler.workers.get(address)
        return None if left is None or worker is None else int(left + worker.memory.managed)

    def _coming(self, member: Member) -> int:
        """Bytes that other fits have yet to load there."""
        return sum(
            len(entry.serves.get(member.key, frozenset()) - member.holding(entry.id).serving)
            * entry.spec.loaded_bytes(on_cpu=True)
            for entry in map(self._state.entries.get, member.unsettled)
            if entry and entry.defined
        )

    async def define(self, spec: Spec, origin: Sequence[Excerpt] = ()) -> None:
        """With an `origin`, the workers read the shards from files."""
        await self.admit(spec)
        self._state.define(find(self._state, spec.id), spec, origin, time.monotonic())

    async def ready(self, index: str, limits: Limits) -> Readiness:
        """Wait until the workers that are up have made their copies and loaded their shards.

        It ends, since a worker that stalls goes down, and one that fails or dies is passed over.
        """
        await self._watchdog.fresh_reports(limits.recovery)
        state, members, staffed = self._state, self._state.members, time.monotonic()
        while True:
            entry = find(state, index)
            faults = [fault for _, fault in entry.barred.values()]
            refusals = [fault for fault in faults if fault.kind is Kind.REFUSED]
            if refusals or (faults and not any(entry.placement)):
                return Readiness(fault=(refusals or faults)[0])
            missing = tuple(s for s in range(entry.spec.n_shards) if not entry.in_reach(s, members))
            if missing and not entry.origin:
                return Readiness(missing)
            if not missing or entry.readers:
                staffed = time.monotonic()
            elif entry.unreadable:
                return Readiness(fault=next(iter(entry.unreadable.values()))[1])
            elif time.monotonic() - staffed > limits.recovery:
                return Readiness(fault=Fault(Kind.UNREACHABLE))
            building = (m.up and index in state.orders(m).building for m in members.values())
            if not (missing or any(building)):
                state.finish(entry, time.monotonic())
                return Readiness(warnings=self._warnings(index))
            await asyncio.sleep(POLL / 2)

    def _warnings(self, index: str) -> tuple[str, ...]:
        devices = [(m.address, m.holding(index).device) for m in self._state.members.values()]
        notes = [(address, device.warning) for address, device in devices if device]
        notes += [(address, PAUSED) for address in paused_workers(self._scheduler)]
        return tuple(f"Worker {address}: {note}" for address, note in notes if note)
