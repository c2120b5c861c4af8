"""Which cached copies to make, and which to give up. Pure: no clock, no I/O.

A cached copy is one that a worker serves only so that a group of few workers has the whole index.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from mgknn.cluster.protocol import costs
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.scheduler import groups
from mgknn.cluster.scheduler.entry import Entries, Entry
from mgknn.cluster.scheduler.groups import Assignment
from mgknn.cluster.scheduler.membership import Member, Members

#: The share of a worker's room that copies leave free, and that below which they are given up.
_HEADROOM, _LAST_RESERVE = 1 / 10, 1 / 50
_DISK = "disk"


def shard_bytes(spec: Spec, kind: str) -> int:
    """What one shard takes of a kind of room."""
    return spec.shard_rows * spec.row_bytes if kind == _DISK else spec.loaded_bytes(kind == "cpu")


def kind_of(entry: Entry, member: Member) -> str | None:
    device = member.holding(entry.id).device
    return device.kind if device else None


def cached_bytes(entry: Entry, member: Member, kind: str | None = None) -> int:
    """What its cached copies are to take on the member's device, or of a `kind` of room."""
    device = kind_of(entry, member) or "gpu"
    if kind not in (None, _DISK, device):
        return 0
    return len(entry.cached(member.key)) * shard_bytes(entry.spec, kind or device)


@dataclass(frozen=True)
class Cache:
    """A view of the catalog at one moment, for decisions on cached copies. It owns nothing."""

    entries: Entries
    members: Members
    #: Most bytes of cached copies on one worker's device.
    limit: float

    def improved(self, entry: Entry, ahead: float, now: float) -> list[Assignment] | None:
        """Groups of more `groups.merit`, if there is room and the searches repay them.

        They have lost ``entry.wasted`` seconds so far, and those at hand will lose `ahead` more.
        """
        able = {
            key: host
            for key, host in entry.hosts.items()
            if self.members[key].up and entry.uncached.get(key, now) <= now
        }
        capacity, n_shards = self._capacities(entry, list(able)), entry.spec.n_shards
        formed = groups.form(able, capacity, n_shards)
        if entry.groups:
            # An index that has earned its groups gets more on workers that have joined.
            outside = {k: host for k, host in able.items() if not entry.assigned(k)}
            roomy = {able[group[0]] for group in formed if groups.is_local(group, able)}
            if added := [
                group
                for group in groups.form(outside, capacity, n_shards)
                if groups.is_local(group, able) or roomy.isdisjoint(able[key] for key in group)
            ]:
                return [*entry.groups, *self._assigned(entry, added)]
        new = self._assigned(entry, formed) if len(formed) >= 2 else []
        if groups.merit(new, entry.hosts) <= groups.merit(entry.groups, entry.hosts):
            return None
        return new if entry.wasted + ahead >= self._cost(entry, new) else None

    def _assigned(self, entry: Entry, formed: list[list[str]]) -> list[Assignment]:
        has = {key: member.holding(entry.id).held for key, member in self.members.items()}
        return [groups.assign(group, entry.serves, has, entry.spec.n_shards) for group in formed]

    def _cost(self, entry: Entry, new: list[Assignment]) -> float:
        """The workers copy side by side."""
        return max(
            costs.copying(entry.spec, on_cpu, len(shards - has.held), len(shards - has.serving))
            for group in new
            for key, shards in group.items()
            for has in [self.members[key].holding(entry.id)]
            for on_cpu in [kind_of(entry, self.members[key]) == "cpu"]
        )

    def _capacities(self, entry: Entry, keys: list[str]) -> dict[str, int]:
        """A GPU that its worker has yet to use is taken to be like the least of the others."""
        kinds = {key: kind_of(entry, self.members[key]) for key in keys}
        usual = max(filter(None, kinds.values()), default="cpu")
        found = {key: self._capacity(entry, self.members[key], kinds[key] or usual) for key in keys}
        known = [key for key in keys if (kinds[key] or usual) in self.members[key].room]
        least = min((found[key] for key in known), default=0)
        return {key: found[key] if key in known else min(found[key], least) for key in keys}

    def _capacity(self, entry: Entry, member: Member, kind: str) -> int:
        """How many of its shards the member could serve."""
        spec, serves = entry.spec, len(entry.serves.get(member.key, ()))
        if not member.room or (kind == "gpu" and member.streams):
            return serves
        others = sum(cached_bytes(e, member) for e in self.cached_on(member) if e is not entry)
        more = [(self.limit - others) / shard_bytes(spec, kind)]
        for room in kind, _DISK:
            free = self._free(member, room, _HEADROOM) + cached_bytes(entry, member, room)
            more.append(free / shard_bytes(spec, room))
        return serves + int(max(0, min(*more, spec.n_shards)))

    def _free(self, member: Member, kind: str, reserve: float) -> float:
        """The member's share of its room, once it has all that it is meant to have."""
        if (room := member.room.get(kind)) is None:
            return math.inf
        rooms = (other.room.get(kind) for other in self.members.values() if other.address)
        sharers = max(1, sum(other is not None and other.pool == room.pool for other in rooms))
        return (room.free - reserve * room.total) / sharers - sum(self._coming(member, kind))

    def _coming(self, member: Member, kind: str) -> Iterator[int]:
        for index in member.unsettled & self.entries.keys():
            entry, holding = self.entries[index], member.holding(index)
            if entry.defined and (kind == _DISK or kind_of(entry, member) in (None, kind)):
                own = entry.keeps if kind == _DISK else entry.serves
                wanted = entry.assigned(member.key).union(own.get(member.key, ()))
                has = holding.held if kind == _DISK else holding.serving
                yield len(wanted - has) * shard_bytes(entry.spec, kind)

    def cached_on(self, member: Member) -> list[Entry]:
        """The indexes with a cached copy there, the longest unused first."""
        return [entry for entry in self._grouped if entry.cached(member.key)]

    @cached_property
    def _grouped(self) -> list[Entry]:
        return sorted((e for e in self.entries.values() if e.groups), key=lambda e: e.searched)

    def surplus(self, member: Member) -> Entry | None:
        """The index to give up there, if the worker is short of room or over the limit."""
        short = {k for k, room in member.room.items() if room.free < _LAST_RESERVE * room.total}
        if member.streams:
            short.add("gpu")
        cached = self.cached_on(member) if short or self.limit < math.inf else []
        if sum(cached_bytes(entry, member) for entry in cached) > self.limit:
            return cached[0]
        return next((e for e in cached if any(cached_bytes(e, member, k) for k in short)), None)

    def in_the_way(self, spec: Spec, member: Member, n_shards: int) -> list[Entry]:
        """The indexes to give up there, so that it can serve `n_shards` of a new one."""
        gone: list[Entry] = []
        for kind in member.room if (cached := self.cached_on(member)) else ():
            if kind == _DISK or spec.device == "auto" or (spec.device == "cpu") == (kind == "cpu"):
                needed = (
                    n_shards * shard_bytes(spec, kind) * (spec.replicas if kind == _DISK else 1)
                )
                free = self._free(member, kind, _HEADROOM)
                for entry in cached:
                    if (size := cached_bytes(entry, member, kind)) and free < needed:
                        gone, free = [*gone, entry], free + size
        return list(dict.fromkeys(gone))
