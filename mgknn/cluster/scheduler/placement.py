"""Where an index's durable copies should be. Pure: no clock, no I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set

#: For each shard its members. The first serves it; the others keep spare copies on disk.
Placement = tuple[tuple[str, ...], ...]


def place(
    previous: Placement, hosts: Mapping[str, str], holders: Sequence[Set[str]], replicas: int
) -> Placement:
    """Even out the load over the members in `hosts`, moving as little as that allows.

    `hosts` gives each member's host; its order breaks ties. `holders` says who has each shard now.
    """
    if not hosts:
        return tuple(() for _ in previous)
    kept = [[member for member in members if member in hosts] for members in previous]
    have = [{*members, *held} for members, held in zip(kept, holders, strict=True)]
    servers = _servers([members[0] if members else None for members in previous], list(hosts), have)
    placed = [[server] for server in servers]
    load = Counter(servers)
    for members, old in zip(placed, kept, strict=True):
        for member in old:
            if (
                len(members) < replicas
                and member not in members
                and _spreads(member, members, hosts)
            ):
                members.append(member)
                load[member] += 1
    for members, held in zip(placed, have, strict=True):
        while len(members) < min(replicas, len(hosts)):
            free = [
                member
                for member in hosts
                if member not in members and _spreads(member, members, hosts)
            ]
            members.append(min(free, key=lambda member: (member not in held, load[member])))
            load[members[-1]] += 1
    while _move_a_spare(placed, hosts, load):
        pass
    return tuple(map(tuple, placed))


def outgrown(n_shards: int, cut_for: int, n_workers: int) -> bool:
    """Whether more workers have come than an index was cut for, and share it badly."""
    return n_workers > cut_for and n_shards % n_workers > 0 and n_shards < 4 * n_workers


def _spreads(member: str, others: Sequence[str], hosts: Mapping[str, str]) -> bool:
    """Whether `member` is on a new host, or no new host is to be had."""
    used = {hosts[other] for other in others}
    return hosts[member] not in used or used.issuperset(hosts.values())


def _servers(previous: list[str | None], members: list[str], have: Sequence[Set[str]]) -> list[str]:
    load = dict.fromkeys(members, 0) | Counter(member for member in previous if member in members)
    servers = []
    for shard, member in enumerate(previous):
        if member is None or member not in load:
            member = min(members, key=lambda member: (member not in have[shard], load[member]))
            load[member] += 1
        servers.append(member)
    while True:
        busiest, idlest = max(members, key=load.__getitem__), min(members, key=load.__getitem__)
        if load[busiest] - load[idlest] <= 1:
            return servers
        movable = [shard for shard, member in enumerate(servers) if member == busiest]
        servers[max(movable, key=lambda shard: idlest in have[shard])] = idlest
        load[busiest] -= 1
        load[idlest] += 1


def _move_a_spare(placed: list[list[str]], hosts: Mapping[str, str], load: Counter[str]) -> bool:
    """Move one spare copy to a member with at least two copies fewer, if there is such a move."""
    by_load = sorted(hosts, key=load.__getitem__)
    for members in placed:
        for slot, old in enumerate(members[1:], start=1):
            for new in by_load:
                if load[old] - load[new] <= 1:
                    break
                moved = [*members[:slot], new, *members[slot + 1 :]]
                spread = all(_spreads(moved[i], moved[:i], hosts) for i in range(slot, len(moved)))
                if new not in members and spread:
                    members[slot] = new
                    load.update({old: -1, new: 1})
                    return True
    return False
