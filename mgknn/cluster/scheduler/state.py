"""What the catalog knows, and how each event changes it. No clock, no I/O.

Work is done only for what has changed: an index is planned again when something concerns it, and a
worker's orders are worked out only for the indexes that it has yet to settle.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from mgknn.cluster.protocol import costs
from mgknn.cluster.protocol.faults import CRASH_BUDGET, Fault, Kind
from mgknn.cluster.protocol.logs import log_id
from mgknn.cluster.protocol.messages import RESTORE, Demand, Holding, Orders, Report, Route
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.scheduler import orders, routes
from mgknn.cluster.scheduler.cache import Cache
from mgknn.cluster.scheduler.entry import Entry
from mgknn.cluster.scheduler.log import Log
from mgknn.cluster.scheduler.membership import Member
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt

#: ``record(action, message, entries)`` tells of what has happened to those indexes.
Record = Callable[[str, str, Iterable[Entry]], None]
#: Seconds between two looks at whether an index should have more groups, or a worker fewer copies.
_REVIEW = 0.4


class ClusterState:
    """Owns the members and the entries. Everything else reads them, and tells it of events."""

    def __init__(self, limits: Limits, record: Record) -> None:
        self.members: dict[str, Member] = {}
        self.entries: dict[str, Entry] = {}
        #: Of the entries that change.
        self.logs: dict[str, Log] = {}
        self.limits, self._record, self._latest_writer = limits, record, 0
        #: The setting ``mgknn.cache-size``.
        self.cache_limit = math.inf
        #: Called whenever workers may have new orders.
        self.on_change: Callable[[], None] = lambda: None
        self._versions: dict[str, int] = {}
        self._rerouted: set[str] = set()
        #: When a wait ends, after which everything is planned again.
        self._alarms: list[float] = []

    @property
    def _cache(self) -> Cache:
        return Cache(self.entries, self.members, self.cache_limit)

    def member_at(self, address: str) -> Member | None:
        """By its worker's address or its nanny's."""
        return next((m for m in self.members.values() if address in (m.address, m.key)), None)

    def _replan(self, now: float, entries: Iterable[Entry] | None = None) -> None:
        """Those indexes; or all of them, after a change of members."""
        eligible = [m for m in self.members.values() if m.keeps_its_place(now, self.limits.stall)]
        gone = [m for m in self.members.values() if not m.address and m not in eligible]
        for member in gone:
            for index in list(member.holdings):
                self._note_holding(member, index, None)
            del self.members[member.key]
        for entry in self.entries.values() if entries is None or gone else entries:
            if entry.defined:
                entry.replan(self.members, eligible, now)
                self._rerouted.add(entry.id)
                for member in self.members.values():
                    member.unsettled.add(entry.id)
        self.on_change()

    def _until(self, moment: float) -> float:
        heapq.heappush(self._alarms, moment)
        return moment

    def tick(self, now: float, limits: Limits, cache_limit: float) -> None:
        """Time has passed, and the settings may have changed."""
        due, self.limits, self.cache_limit = limits.stall != self.limits.stall, limits, cache_limit
        for member in self.members.values() if due else ():
            self._until((member.down_since or now) + limits.stall)
        while self._alarms and self._alarms[0] <= now:
            due = True
            heapq.heappop(self._alarms)
        if due:
            self._replan(now)
        for entry in self.entries.values():
            while entry.groups and now - entry.searched > limits.busy:
                member = self.members[next(iter(entry.groups[0]))]
                self._uncache(entry, member, "it has long been unused", now, 0)

    # What happens to indexes.

    def reserve(self, index: str, allows_kills: bool) -> Entry:
        for member in self.members.values():
            if member.trouble and member.trouble.kind is Kind.RAISED:
                member.trouble = None  # The cause may have been mended since an earlier fit.
        return self.entries.setdefault(index, Entry(index, allows_kills))

    def count_on(self, entry: Entry) -> int:
        """Fix the number of workers that a fit is cut for."""
        entry.n_workers = max(1, sum(not (m.trouble or m.leaving) for m in self.members.values()))
        return entry.n_workers

    def make_room(self, entry: Entry, spec: Spec, now: float) -> list[Entry]:
        """Give up the cached copies that are in the way of a new index. Returns their indexes."""
        share, cache = -(-spec.n_shards // entry.n_workers), self._cache
        plans = [(m, cache.in_the_way(spec, m, share)) for m in self.members.values()]
        for member, others in plans:
            for other in others:
                self._uncache(other, member, "a fit needs the room", now, self.limits.stall)
        return [other for _, others in plans for other in others]

    def define(self, entry: Entry, spec: Spec, origin: Sequence[Excerpt], now: float) -> None:
        entry.defined, entry.holders = spec, [set() for _ in range(spec.n_shards)]
        self.read_from(entry, origin, now)

    def read_from(self, entry: Entry, origin: Sequence[Excerpt], now: float) -> None:
        entry.origin, entry.unreadable = origin, {}
        self._replan(now, [entry])

    def finish(self, entry: Entry, now: float) -> None:
        entry.ready = True
        self._replan(now, [entry])

    def current(self, index: str) -> str:
        """What a fitted index goes by: another id, once it has been written to."""
        return log_id(index) if log_id(index) in self.entries else index

    def next_writer(self, log: Log) -> None:
        log.epoch = self._latest_writer = self._latest_writer + 1

    def forget(self, index: str) -> None:
        del self.entries[index]
        self._versions = {i: version for i, version in self._versions.items() if i != index}
        self._rerouted.discard(index)
        for member in self.members.values():
            member.unsettled.add(index)
        self.on_change()

    # What happens to workers.

    def joined(self, address: str, host: str, nanny: str | None, now: float) -> Member:
        member = self.members.setdefault(nanny or address, Member(nanny or address, host, nanny))
        member.address, member.trouble, member.leaving = address, None, False
        self._goes_down(member, now)
        return member

    def _goes_down(self, member: Member, now: float) -> None:
        member.down_since = now
        self._until(now + self.limits.stall)
        self._replan(now)

    def left(self, member: Member, now: float, *, announce: bool) -> None:
        unfinished, member.building = member.building & self.entries.keys(), set()
        for entry in map(self.entries.__getitem__, unfinished):
            entry.strikes[member.key] += 1
            if entry.strikes[member.key] >= CRASH_BUDGET:
                self._bar(member, entry, Fault(Kind.CRASHED, member.address or "", "load"), now)
            elif entry.strikes[member.key] > 1 and entry.cached(member.key):
                self._uncache(entry, member, "it died twice copying", now, self.limits.busy)
        if announce and not member.leaving:
            message = f"worker {member.address} is gone; other copies take over"
            self._record("lost", message, self.entries.values())
        member.address, member.stamp, member.epoch, member.room = None, 0.0, 0, {}
        member.holdings = {index: Holding(had.held) for index, had in member.holdings.items()}
        member.streams.clear()
        self._goes_down(member, now)

    def set_leaving(self, member: Member, leaving: bool, now: float) -> None:
        member.leaving = leaving
        self._replan(now)

    def suspected(self, member: Member, now: float) -> None:
        """A caller got no answer from it, so all callers avoid it until its next report."""
        member.suspected = now
        self._rerouted.update(member.holdings.keys() & self.entries.keys())
        self.on_change()

    def checked(self, member: Member, trouble: Fault | None, poisoned: bool, now: float) -> None:
        """What the latest attempt to reach it showed."""
        # A worker that has died is announced when Dask removes it, a moment from now.
        dead = trouble and trouble.kind in (Kind.UNREACHABLE, Kind.CRASHED) and not poisoned
        everyone = self.entries.values()
        if trouble and not dead and member.evicted != member.address:
            member.evicted = member.address
            self._record("evict", f"{trouble.headline}; routing around it", everyone)
        if member.trouble and not trouble:
            self._record("return", f"worker {member.address} is responding again", everyone)
        member.trouble, member.evicted = trouble, member.evicted if trouble else None
        if trouble and member.up:
            self._goes_down(member, now)
        elif not trouble and not member.up:
            member.down_since = None
            self._replan(now)

    def reported(self, member: Member, report: Report, asked: float, now: float) -> None:
        if member.suspect:
            self._rerouted.update(member.holdings.keys() & self.entries.keys())
        known, member.stamp, member.asked, member.heard = member.stamp, report.stamp, asked, now
        member.epoch, member.room, member.usage = report.epoch, report.room, report.usage
        unlisted = {} if report.partial else dict.fromkeys(member.holdings)
        changed = {
            index
            for index, holding in (unlisted | dict(report.holdings)).items()
            if self._note_holding(member, index, holding, announce=bool(known))
        }
        member.unsettled |= member.holdings.keys() & changed
        for index in report.failures.keys() & self.entries.keys():
            self._failed(member, self.entries[index], report.failures[index], now)
        if concerned := (changed | report.failures.keys()) & self.entries.keys():
            self._replan(now, map(self.entries.__getitem__, concerned))
        for index in report.demand.keys() & self.entries.keys():
            self._searched(self.entries[index], report.demand[index], now)
        if now - member.relieved > 4 * _REVIEW and (surplus := self._cache.surplus(member)):
            member.relieved = now  # Its next reading may still show the copy.
            why = "it is short of room, or over mgknn.cache-size"
            self._uncache(surplus, member, why, now, self.limits.stall)
        if member.up:  # Until then it is given no files to read.
            building = orders.settled(member, self.entries, self.members).building
            for entry in filter(None, map(self.entries.get, member.building - building)):
                entry.strikes.pop(member.key, None)
                entry.starved.pop(member.key, None)
            member.building = building

    def _note_holding(
        self, member: Member, index: str, new: Holding | None, announce: bool = False
    ) -> bool:
        """Returns whether any plan could change for it."""
        old = member.holdings.pop(index, None)
        if new is not None:
            member.holdings[index] = new
        before, after = old or Holding(), member.holding(index)
        (member.streams.add if after.streams else member.streams.discard)(index)
        if (entry := self.entries.get(index)) and entry.defined:
            for shard in before.held - after.held:
                entry.holders[shard].discard(member.key)
            for shard in sorted(after.held - before.held):
                entry.holders[shard].add(member.key)
                entry.starved.pop(member.key, None)
                read = shard in entry.readers
                if announce and entry.ready and (read or shard in entry.keeps.get(member.key, ())):
                    how = "reloaded from its files on" if read else "copied to"
                    message = f"shard {shard} was {how} worker {member.address}"
                    self._record("repair", message, [entry])
        return old is None or replace(before, answered={}) != replace(after, answered={})

    def _failed(self, member: Member, entry: Entry, fault: Fault, now: float) -> None:
        its_own = fault.worker == member.address and fault.kind in (Kind.RAISED, Kind.REFUSED)
        # If its source failed, others are tried, until that has gone on for too long.
        if not its_own and now - entry.starved.setdefault(member.key, now) <= self.limits.recovery:
            return
        if its_own and fault.phase == RESTORE:
            # Unlike a bar, this leaves the member its copies, and lets it take more from others.
            entry.unreadable[member.key] = self._until(now + self.limits.stall), fault
            message = f"worker {member.address} cannot read the files. {fault.gist}"
            self._record("bar", message, [entry])
        elif entry.groups and entry.keeps.get(member.key, frozenset()).isdisjoint(fault.shards):
            self._uncache(entry, member, fault.cause, now, self.limits.recovery)
        else:
            self._bar(member, entry, fault, now)

    def _bar(self, member: Member, entry: Entry, fault: Fault, now: float) -> None:
        entry.barred[member.key] = self._until(now + self.limits.recovery), fault
        message = f"worker {member.address} is passed over for now: {fault.cause}"
        self._record("bar", message, [entry])

    # Cached copies.

    def _searched(self, entry: Entry, demand: Demand, now: float) -> None:
        entry.searched, entry.wasted = now, entry.wasted + demand.wasted
        entry.tally.update(queries=demand.queries, writes=demand.writes)
        if not entry.ready or len(entry.groups) == len(entry.hosts) or now < entry.review_at:
            return
        if not entry.groups and entry.wasted + demand.ahead < costs.LEAST_COPYING:
            return
        entry.review_at = now + _REVIEW
        if better := self._cache.improved(entry, demand.ahead, now):
            entry.groups, entry.wasted = better, 0.0
            entry.unloading.clear()
            self._record("cache", f"caching copies, to search in {len(better)} groups", [entry])
            self._replan(now, [entry])

    def _uncache(self, entry: Entry, member: Member, why: str, now: float, seconds: float) -> None:
        """The member's group goes, and it gets no other for so many `seconds`."""
        entry.uncached[member.key], entry.wasted = now + seconds, 0.0
        for group in [group for group in entry.groups if member.key in group]:
            entry.groups.remove(group)
            entry.unloading |= group.keys()
            self._record("cache", f"worker {member.address} drops its cache: {why}", [entry])
        self._replan(now, [entry])

    # What follows for callers and for workers.

    def route(self, entry: Entry, now: float) -> Route:
        self._reroute(entry)
        assert entry.route is not None
        missing = {shard: now - since for shard, since in entry.missing_since.items()}
        return replace(entry.route, missing=missing)

    def _reroute(self, entry: Entry) -> None:
        if entry.id in self._rerouted:
            self._rerouted.remove(entry.id)
            entry.route = routes.route(entry, self.members)
            self._versions = {**self._versions, entry.id: entry.route.version}

    def orders(self, member: Member) -> Orders:
        return orders.pending(member, self.entries, self.members)

    def send(self, member: Member, epoch: int) -> Orders:
        """The orders that the member is now being given."""
        for entry in [self.entries[index] for index in self._rerouted]:
            if entry.ready:
                self._reroute(entry)
        given = orders.settled(member, self.entries, self.members)
        if member.stamp:
            member.building |= given.building
        return replace(
            given,
            routes=self._versions,
            epoch=epoch,
            writers={index: log.epoch for index, log in self.logs.items()},
            latest_writer=self._latest_writer,
            may_combine=self.cache_limit == math.inf,
        )
