"""Where an index can be searched just now. Pure: no clock, no I/O."""

from __future__ import annotations

from dataclasses import replace

from mgknn.cluster.protocol.messages import Group, Route
from mgknn.cluster.scheduler.entry import Entry
from mgknn.cluster.scheduler.membership import Member, Members
from mgknn.search.devices import Device

#: Holders of a shard that a route lists, besides those that are meant to have it.
_FURTHER = 2


def route(entry: Entry, members: Members) -> Route:
    """Its version is that of the entry's last route, unless a caller would act otherwise on it."""
    up = {key: member.address or "" for key, member in members.items() if member.up}
    sound = {key: address for key, address in up.items() if not members[key].suspect} or up
    holdings = {key: members[key].holding(entry.id) for key in up}
    holders, planned = [], []
    for shard, keys in enumerate(entry.placement):
        # If every worker has been passed over, a fit still gets as far as being told why.
        planned.append(tuple(sound[key] for key in keys or sound if key in sound))
        whole = keys and len(planned[-1]) == len(keys) and entry.holders[shard].issuperset(keys)
        as_planned = whole and shard in holdings[keys[0]].serving
        holders.append(planned[-1] if as_planned else _best_holders(entry, shard, members))
    groups = complete_groups(entry, members)
    if not entry.spec.n_shards:  # Any worker can fetch an index's small segments.
        groups = [{address: ()} for address in sorted(sound.values())]
    widest = _group_of(holders) if holders and all(holders) else None
    # Without it, the many workers that are in no group would have nothing to do.
    if widest and 4 * sum(map(len, groups)) < 3 * len(up):
        groups.append(widest)
    devices = [holding.device for holding in holdings.values() if holding.device]
    new = Route(
        entry.route.version if entry.route else 1,
        tuple(sorted(sound.values())),
        tuple(groups),
        widest,
        streams=any(holding.streams for holding in holdings.values()),
        device=max(devices, key=lambda device: device.kind == "gpu", default=Device("cpu")),
        holders=tuple(holders),
        planned=tuple(planned),
    )
    old = entry.route or new
    same = all(
        getattr(old, n) == getattr(new, n) for n in ("workers", "groups", "widest", "streams")
    )
    return new if same else replace(new, version=new.version + 1)


def complete_groups(entry: Entry, members: Members) -> list[Group]:
    """The planned groups whose members are all sound, and have loaded their shards."""

    def ready(member: Member, shards: frozenset[int]) -> bool:
        return member.up and not member.suspect and shards <= member.holding(entry.id).serving

    every = tuple(range(entry.spec.n_shards))  # One object, which a message holds once.
    return [
        {
            members[key].address or "": every if len(group) == 1 else tuple(sorted(shards))
            for key, shards in group.items()
        }
        for group in entry.groups
        if all(ready(members[key], shards) for key, shards in group.items())
    ]


def _best_holders(entry: Entry, shard: int, members: Members) -> tuple[str, ...]:
    keys = entry.placement[shard]

    def rank(member: Member) -> tuple[bool, bool, int, str]:
        place = keys.index(member.key) if member.key in keys else len(keys)
        return member.suspect, not entry.is_served(shard, member), place, member.key

    best = sorted(entry.in_reach(shard, members), key=rank)[: len(keys) + _FURTHER]
    return tuple(member.address for member in best if member.address)


def _group_of(holders: list[tuple[str, ...]]) -> Group:
    shards: dict[str, list[int]] = {}
    for shard, (best, *_) in enumerate(holders):
        shards.setdefault(best, []).append(shard)
    return {worker: tuple(some) for worker, some in shards.items()}
