"""Where an index's copies should be. Pure: no clock, no I/O.

A place is a *seat*: a nanny, whose folder outlives its worker's crashes, or a worker without one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence, Set

#: For each shard its seats. The first serves it; the others keep spare copies on disk.
Placement = tuple[tuple[str, ...], ...]


def place(
    previous: Placement, hosts: Mapping[str, str], holders: Sequence[Set[str]], replicas: int
) -> Placement:
    """Even out the load over the seats in `hosts`, moving as little as that allows.

    `hosts` gives each seat's host; its order breaks ties. `holders` says who has each shard now.
    """
    if not hosts:
        return tuple(() for _ in previous)
    kept = [[seat for seat in seats if seat in hosts] for seats in previous]
    have = [{*seats, *held} for seats, held in zip(kept, holders, strict=True)]
    servers = _servers([seats[0] if seats else None for seats in previous], list(hosts), have)
    placed = [[server] for server in servers]
    load = Counter(servers)
    for seats, old in zip(placed, kept, strict=True):
        for seat in old:
            if len(seats) < replicas and seat not in seats and _spreads(seat, seats, hosts):
                seats.append(seat)
                load[seat] += 1
    for seats, held in zip(placed, have, strict=True):
        while len(seats) < min(replicas, len(hosts)):
            free = [seat for seat in hosts if seat not in seats and _spreads(seat, seats, hosts)]
            seats.append(min(free, key=lambda seat: (seat not in held, load[seat])))
            load[seats[-1]] += 1
    while _move_a_spare(placed, hosts, load):
        pass
    return tuple(map(tuple, placed))


def outgrown(n_shards: int, cut_for: int, n_workers: int) -> bool:
    """Whether more workers have come than an index was cut for, and share it badly."""
    return n_workers > cut_for and n_shards % n_workers > 0 and n_shards < 4 * n_workers


def _spreads(seat: str, others: Sequence[str], hosts: Mapping[str, str]) -> bool:
    """Whether `seat` is on a new host, or no new host is to be had."""
    used = {hosts[other] for other in others}
    return hosts[seat] not in used or used.issuperset(hosts.values())


def _servers(previous: list[str | None], seats: list[str], have: Sequence[Set[str]]) -> list[str]:
    load = dict.fromkeys(seats, 0) | Counter(seat for seat in previous if seat in seats)
    servers = []
    for shard, seat in enumerate(previous):
        if seat is None or seat not in load:
            seat = min(seats, key=lambda seat: (seat not in have[shard], load[seat]))
            load[seat] += 1
        servers.append(seat)
    while True:
        busiest, idlest = max(seats, key=load.__getitem__), min(seats, key=load.__getitem__)
        if load[busiest] - load[idlest] <= 1:
            return servers
        movable = [shard for shard, seat in enumerate(servers) if seat == busiest]
        servers[max(movable, key=lambda shard: idlest in have[shard])] = idlest
        load[busiest] -= 1
        load[idlest] += 1


def _move_a_spare(placed: list[list[str]], hosts: Mapping[str, str], load: Counter[str]) -> bool:
    """Move one spare copy to a seat with at least two copies fewer, if there is such a move."""
    by_load = sorted(hosts, key=load.__getitem__)
    for seats in placed:
        for slot, old in enumerate(seats[1:], start=1):
            for new in by_load:
                if load[old] - load[new] <= 1:
                    break
                moved = [*seats[:slot], new, *seats[slot + 1 :]]
                spread = all(_spreads(moved[i], moved[:i], hosts) for i in range(slot, len(moved)))
                if new not in seats and spread:
                    seats[slot] = new
                    load.update({old: -1, new: 1})
                    return True
    return False
