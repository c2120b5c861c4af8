"""What the catalog knows, and the orders and routes that follow from it. No clock, no I/O."""

from __future__ import annotations

import zlib
from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import Orders, Report, Route, ShardKey, Spec
from mgknn.cluster.scheduler.placement import Placement, place
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt, Header

#: Shards that a worker is told to read from files at once, which keeps its orders short.
_RESTORES = 2


@dataclass(eq=False)
class Seat:
    """A nanny and its successive workers, which inherit each other's copies; or a lone worker."""

    key: str
    host: str
    nanny: str | None
    #: The worker's address; None between a worker and its replacement.
    address: str | None = None
    #: When it stopped being usable; None while it is.
    down_since: float | None = None
    trouble: Fault | None = None
    #: The worker whose eviction has been announced, until it returns.
    evicted: str | None = None
    leaving: bool = False
    report: Report = field(default_factory=Report)
    #: When the report was asked for.
    asked: float = 0.0
    #: When a caller last got no answer from it.
    suspected: float = 0.0
    #: The indexes that it has been told to load or copy some of, and has yet to report done.
    building: set[str] = field(default_factory=set)

    @property
    def up(self) -> bool:
        return self.down_since is None

    @property
    def suspect(self) -> bool:
        return self.suspected > self.asked

    @property
    def state(self) -> str:
        if self.up:
            return "leaving" if self.leaving else "up"
        return "restarting" if not self.address else "unresponsive" if self.trouble else "joining"


@dataclass
class Entry:
    """An index. It has no spec until its fit has measured the input."""

    owner: str
    allows_kills: bool
    spec: Spec | None = None
    placement: Placement = ()
    #: How many workers it was cut for.
    n_workers: int = 1
    #: Whether its fit has finished.
    ready: bool = False
    #: Seats on which loading or copying failed: until when they are passed over, and why.
    barred: dict[str, tuple[float, Fault]] = field(default_factory=dict)
    #: Each seat's deaths in a row with some of it to load or copy. A slow restart is a new `Seat`.
    strikes: Counter[str] = field(default_factory=Counter)
    #: Since when each seat has failed to get any copy from the others.
    starved: dict[str, float] = field(default_factory=dict)
    missing_since: dict[int, float] = field(default_factory=dict)
    #: When it goes, once the owner has let go and no task refers to it.
    expires: float | None = None
    events: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=100))
    #: Whether it has ever been published, so that others may be using it.
    shared: bool = False
    #: Attached handles' calls and lazy results, each with its client.
    holds: dict[str, str] = field(default_factory=dict)
    #: For each shard, where in files it can be read; and who is to read those that nobody has.
    origin: Sequence[Excerpt] = ()
    readers: dict[int, str] = field(default_factory=dict)
    #: Seats that failed to read them: until when they are passed over, and why.
    unreadable: dict[str, tuple[float, Fault]] = field(default_factory=dict)


@dataclass(frozen=True)
class Publication:
    index: str
    header: Header
    #: Differs each time, since one index can be published again with other parameters.
    edition: str


class Roster:
    def __init__(self) -> None:
        self.seats: dict[str, Seat] = {}
        self.entries: dict[str, Entry] = {}
        self.published: dict[str, Publication] = {}
        #: Names that the scheduler is to serve but cannot yet, and why.
        self.awaited: dict[str, str] = {}
        self._holders: dict[ShardKey, list[Seat]] = {}

    def expired(self, now: float) -> list[str]:
        """The indexes that have no owner, name or attached caller any more."""
        named = {publication.index for publication in self.published.values()}
        return [
            index
            for index, entry in self.entries.items()
            if entry.expires and entry.expires < now and not entry.holds and index not in named
        ]

    def seat_at(self, address: str) -> Seat | None:
        """By its worker's address or its nanny's."""
        return next((s for s in self.seats.values() if address in (s.address, s.key)), None)

    def holders(self, key: ShardKey, *, up: bool = True) -> list[Seat]:
        return [seat for seat in self._holders.get(key, ()) if seat.up or not up]

    def replan(self, now: float, limits: Limits) -> None:
        """Call after any change. A seat that is down keeps its place for one stall timeout, which
        spares a worker that restarts promptly from any copying."""
        members = []
        for seat in list(self.seats.values()):
            patient = seat.down_since is None or now - seat.down_since < limits.stall
            if patient and not seat.leaving:
                members.append(seat)
            elif seat.address is None:
                del self.seats[seat.key]
        self._holders = {}
        for seat in self.seats.values():
            for key in seat.report.held:
                self._holders.setdefault(key, []).append(seat)
        for index, entry in self.entries.items():
            if entry.spec is None:
                continue
            if entry.ready:  # A fit gives each seat one chance, so that it ends.
                entry.barred = {seat: bar for seat, bar in entry.barred.items() if bar[0] > now}
            # Each index breaks ties in its own order, so that small ones do not pile up.
            members.sort(key=lambda seat: zlib.crc32(f"{index}{seat.key}".encode()))
            hosts = {seat.key: seat.host for seat in members if seat.key not in entry.barred}
            copies = [self.holders((index, s), up=False) for s in range(entry.spec.n_shards)]
            have = [{seat.key for seat in seats} for seats in copies]
            previous = entry.placement or tuple(() for _ in copies)
            entry.placement = place(previous, hosts, have, entry.spec.replicas)
            entry.readers = self._readers(entry, copies, list(hosts), now) if entry.origin else {}
            entry.missing_since = {
                shard: entry.missing_since.get(shard, now)
                for shard, seats in enumerate(copies)
                if not any(seat.address for seat in seats)
                and (shard not in entry.readers or entry.unreadable)
            }

    def _readers(
        self, entry: Entry, copies: list[list[Seat]], members: list[str], now: float
    ) -> dict[int, str]:
        """For each shard with no copy in reach, the seat to read it: a planned one if possible."""
        lacking = [shard for shard, seats in enumerate(copies) if not any(s.up for s in seats)]
        if not lacking:
            entry.unreadable.clear()
        # A load gives each seat one try, so that it ends. A repair keeps trying.
        failed = {k for k, (until, _) in entry.unreadable.items() if until > now or not entry.ready}
        able = [key for key in members if self.seats[key].up and key not in failed]
        return {
            shard: next((k for k in entry.placement[shard] if k in able), able[shard % len(able)])
            for shard in lacking
            if able
        }

    def orders(self, seat: Seat) -> Orders:
        report = seat.report
        fetch: dict[ShardKey, tuple[str, ...]] = {}
        restore: dict[ShardKey, Excerpt] = {}
        serve, rest, drop = set(), set(), set()
        for index, entry in self.entries.items():
            to_read = [shard for shard, reader in entry.readers.items() if reader == seat.key]
            restore |= {(index, shard): entry.origin[shard] for shard in to_read[:_RESTORES]}
            for shard, seats in enumerate(entry.placement):
                key = index, shard
                if key not in report.held:
                    if seat.key in seats and (sources := self._addresses(self.holders(key))):
                        fetch[key] = sources
                elif seats[:1] == (seat.key,):
                    if key not in report.serving:
                        serve.add(key)
                # Nothing is given up until its successors are in place.
                elif seats and self._serves(self.seats[seats[0]], key):
                    if seat.key not in seats and {s.key for s in self.holders(key)} >= set(seats):
                        drop.add(key)
                    elif key in report.serving:
                        rest.add(key)
        keys = (*fetch, *restore, *serve)
        specs = {index: spec for index, _ in keys if (spec := self.entries[index].spec)}
        forget = report.indexes.difference(self.entries)
        changes = frozenset(serve), frozenset(rest), frozenset(drop)
        return Orders(fetch, restore, *changes, forget, specs)

    @staticmethod
    def _serves(seat: Seat, key: ShardKey) -> bool:
        return seat.up and key in seat.report.serving

    @staticmethod
    def _addresses(seats: list[Seat]) -> tuple[str, ...]:
        return tuple(seat.address for seat in seats if seat.address)

    def route(self, index: str, now: float) -> Route:
        entry, up = self.entries[index], [seat for seat in self.seats.values() if seat.up]
        holders, takers = [], []
        for shard, seats in enumerate(entry.placement):
            key, rank = (index, shard), {seat: place for place, seat in enumerate(seats)}
            planned = sorted(up, key=lambda seat: rank.get(seat.key, len(rank)))
            having = [seat for seat in planned if key in seat.report.held]
            having.sort(key=lambda seat: (seat.suspect, key not in seat.report.serving))
            holders.append(self._addresses(having))
            takers.append(
                self._addresses([seat for seat in planned if not seat.suspect] or planned)
            )
        missing = {shard: now - since for shard, since in entry.missing_since.items()}
        return Route(tuple(holders), tuple(takers), missing)

    def last_copies_on(self, seat: Seat) -> bool:
        """Whether a leaving seat has a copy that no staying one has yet, but one is to get."""
        for index, shard in seat.report.held:
            entry = self.entries.get(index)
            wanted = entry and entry.placement and entry.placement[shard]
            takers = wanted and any(self.seats[key].up for key in wanted)
            if takers and all(other.leaving for other in self.holders((index, shard))):
                return True
        return False

    def copies_missing(self, index: str) -> int:
        """Against ``replicas``, capped by the workers that there are."""
        spec = self.entries[index].spec
        assert spec is not None
        wanted = max(1, min(spec.replicas, sum(not seat.leaving for seat in self.seats.values())))
        return sum(max(0, wanted - len(self.holders((index, s)))) for s in range(spec.n_shards))

    def status(self, index: str) -> dict[str, Any]:
        entry, shards = self.entries[index], []
        assert entry.spec is not None
        for shard in range(entry.spec.n_shards):
            key = index, shard
            copies = self.holders(key)
            serving = [seat for seat in copies if self._serves(seat, key)]
            where = {"copies": [*self._addresses(copies)], "serving": [*self._addresses(serving)]}
            shards.append({"rows": entry.spec.span(shard), **where})
        workers = {
            seat.address or seat.key: {
                "device": seat.report.devices.get(index),
                "state": seat.state,
                "answered": dict(seat.report.answered.get(index, {})),
            }
            for seat in self.seats.values()
        }
        whole = not self.copies_missing(index) and all(shard["serving"] for shard in shards)
        answers = all(shard["copies"] for shard in shards)
        state = "unavailable" if not answers else "ok" if whole else "degraded"
        return {"state": state, "shards": shards, "workers": workers, "events": list(entry.events)}
