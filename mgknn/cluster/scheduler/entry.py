"""One index in the catalog, and the orders that follow for each worker. No clock, no I/O."""

from __future__ import annotations

import zlib
from collections import Counter, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import Orders, Route, ShardKey
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.scheduler.groups import Assignment
from mgknn.cluster.scheduler.membership import Member, Members
from mgknn.cluster.scheduler.placement import Placement, place
from mgknn.storage.contents import Excerpt

#: Shards that a worker is told to read from files, or to cache, at once. It keeps orders short.
_AT_ONCE = 4
#: Workers that it is told to try for each.
_SOURCES = 4
_NONE: frozenset[int] = frozenset()


@dataclass(eq=False)
class Entry:
    """An index. It owns the record of where the copies are and should be.

    It has no spec until its fit has measured the input. Only `ClusterState` changes it.
    """

    id: str
    allows_kills: bool
    #: How many workers it was cut for.
    n_workers: int = 1
    defined: Spec | None = None
    #: Whether its fit has finished.
    ready: bool = False
    events: deque[dict[str, Any]] = field(default_factory=lambda: deque(maxlen=100))
    #: When a worker last reported a search of it.
    searched: float = float("-inf")
    #: Its queries, writes and timeouts so far.
    tally: Counter[str] = field(default_factory=Counter)

    #: For each shard, the members that have it on disk.
    holders: list[set[str]] = field(default_factory=list)
    missing_since: dict[int, float] = field(default_factory=dict)
    #: The members that the durable copies are placed on, with their hosts; and those copies.
    hosts: dict[str, str] = field(default_factory=dict)
    placement: Placement = ()
    #: The same by member: the shards to keep, and those of them to serve.
    keeps: dict[str, frozenset[int]] = field(default_factory=dict)
    serves: dict[str, frozenset[int]] = field(default_factory=dict)
    #: Members on which loading or copying failed: until when they are passed over, and why.
    barred: dict[str, tuple[float, Fault]] = field(default_factory=dict)
    #: Each one's deaths in a row with some of it to load or copy. A slow restart is a new `Member`.
    strikes: Counter[str] = field(default_factory=Counter)
    #: Since when each member has failed to get any copy from the others.
    starved: dict[str, float] = field(default_factory=dict)

    #: For each shard, where in files it can be read; and who is to read those that nobody has.
    origin: Sequence[Excerpt] = ()
    readers: dict[int, str] = field(default_factory=dict)
    #: Members that failed to read them: until when they are passed over, and why.
    unreadable: dict[str, tuple[float, Fault]] = field(default_factory=dict)

    #: The groups that cached copies make up, or will.
    groups: list[Assignment] = field(default_factory=list)
    #: Seconds that searches have lost for want of more groups, and when that is next weighed.
    wasted: float = 0.0
    review_at: float = 0.0
    #: Members that get no cached copy, and until when; and those that must unload theirs at once.
    uncached: dict[str, float] = field(default_factory=dict)
    unloading: set[str] = field(default_factory=set)

    #: The route as last worked out.
    route: Route | None = None

    @property
    def spec(self) -> Spec:
        assert self.defined is not None
        return self.defined

    def assigned(self, member: str) -> frozenset[int]:
        """The shards that a member is to serve for its group, if it has one."""
        return next((group[member] for group in self.groups if member in group), _NONE)

    def cached(self, member: str) -> frozenset[int]:
        """Those of them that it would not serve otherwise."""
        return self.assigned(member) - self.serves.get(member, _NONE)

    def in_reach(self, shard: int, members: Members) -> list[Member]:
        return [members[key] for key in self.holders[shard] if members[key].up]

    def replan(self, members: Members, eligible: Iterable[Member], now: float) -> None:
        """Call after any change that concerns it. Copies go on the `eligible` members."""
        if self.ready:  # A fit gives each member one chance, so that it ends.
            self.barred = {key: bar for key, bar in self.barred.items() if bar[0] > now}
        # Each index breaks ties in its own order, so that small ones do not pile up.
        ordered = sorted(eligible, key=lambda member: zlib.crc32(f"{self.id}{member.key}".encode()))
        hosts = {member.key: member.host for member in ordered if member.key not in self.barred}
        if hosts != self.hosts or not self.placement:
            self._place(hosts)
        up = {key for key, member in members.items() if member.up}
        lacking = [shard for shard, keys in enumerate(self.holders) if up.isdisjoint(keys)]
        self.readers = self._readers(lacking, up, now) if self.origin else {}
        self.missing_since = {
            shard: self.missing_since.get(shard, now)
            for shard in lacking
            if not any(members[key].address for key in self.holders[shard])
            and (shard not in self.readers or self.unreadable)
        }

    def _place(self, hosts: dict[str, str]) -> None:
        previous = self.placement or tuple(() for _ in self.holders)
        self.hosts, self.placement = hosts, place(previous, hosts, self.holders, self.spec.replicas)
        self.keeps, self.serves = _by_member(self.placement, None), _by_member(self.placement, 1)
        self.groups = [group for group in self.groups if group.keys() <= hosts.keys()]
        self.review_at = 0.0

    def _readers(self, lacking: list[int], up: set[str], now: float) -> dict[int, str]:
        """For each shard with no copy in reach, the one to read it: a planned one if possible."""
        if not lacking:
            self.unreadable.clear()
        # A load gives each member one try, so that it ends. A repair keeps trying.
        failed = {k for k, (until, _) in self.unreadable.items() if until > now or not self.ready}
        able = [key for key in self.hosts if key in up and key not in failed]
        return {
            shard: next((k for k in self.placement[shard] if k in able), able[shard % len(able)])
            for shard in lacking
            if able
        }

    def orders(self, member: Member, members: Members) -> Orders:
        key, holding = member.key, member.holding(self.id)
        keeps, cached = self.keeps.get(key, _NONE), self.cached(key)
        wanted = self.serves.get(key, _NONE) | cached
        # Durable copies come first.
        fetch = self._sources(keeps - holding.held, member, members) or self._sources(
            sorted(cached - holding.held)[:_AT_ONCE], member, members
        )
        to_read = [shard for shard, reader in self.readers.items() if reader == key]
        to_read = to_read[-_AT_ONCE:]  # The last rows are in the files that a writer replaces.
        rest, drop = set(), set()
        for shard in holding.held - wanted:
            # Nothing is given up until its successors are in place.
            if (planned := self.placement[shard]) and self.is_served(shard, members[planned[0]]):
                in_reach = (members[k].up and k in self.holders[shard] for k in planned)
                if shard not in keeps and all(in_reach):
                    drop.add(shard)
                elif shard in holding.serving:
                    rest.add(shard)
        unload = holding.serving - wanted if key in self.unloading else _NONE
        return Orders(
            fetch,
            {(self.id, shard): self.origin[shard] for shard in to_read},
            serve=self._keys((wanted & holding.held) - holding.serving),
            rest=self._keys(rest),
            unload=self._keys(unload),
            drop=self._keys(drop),
        )

    def is_served(self, shard: int, member: Member) -> bool:
        return member.up and shard in member.holding(self.id).serving

    def _keys(self, shards: Iterable[int]) -> frozenset[ShardKey]:
        return frozenset((self.id, shard) for shard in shards)

    def _sources(
        self, shards: Iterable[int], taker: Member, members: Members
    ) -> dict[ShardKey, tuple[str, ...]]:
        """Those on the taker's host first. Beyond that, each taker has its own order."""

        def distance(source: Member) -> tuple[bool, int]:
            return source.host != taker.host, zlib.crc32(f"{taker.key}{source.key}".encode())

        return {
            (self.id, shard): tuple(filter(None, (source.address for source in nearest)))
            for shard in shards
            if (nearest := sorted(self.in_reach(shard, members), key=distance)[:_SOURCES])
        }


def _by_member(placement: Placement, first: int | None) -> dict[str, frozenset[int]]:
    shards: dict[str, set[int]] = {}
    for shard, members in enumerate(placement):
        for member in members[:first]:
            shards.setdefault(member, set()).add(shard)
    return {member: frozenset(some) for member, some in shards.items()}


Entries = Mapping[str, Entry]
