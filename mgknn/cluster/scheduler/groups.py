"""Arranging workers as groups, each of which serves a whole index. Pure: no clock, no I/O."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Mapping, Sequence, Set

#: The shards that each member of one group is to serve.
Assignment = Mapping[str, frozenset[int]]


def form(hosts: Mapping[str, str], capacity: Mapping[str, int], n_shards: int) -> list[list[str]]:
    """As many groups as there is room for. `capacity` is how many shards each member can serve.

    A group spans hosts only if none of them could hold the index alone.
    """
    by_host: dict[str, list[str]] = {}
    for member in sorted(hosts, key=lambda member: (-capacity[member], member)):
        by_host.setdefault(hosts[member], []).append(member)
    groups, scattered = [], []
    for _, members in sorted(by_host.items()):
        groups += (here := _split(members, capacity, n_shards))
        scattered += [] if here else members
    return groups + _split(scattered, capacity, n_shards)


def is_local(group: Iterable[str], hosts: Mapping[str, str]) -> bool:
    return len({hosts[member] for member in group}) == 1


def merit(groups: Sequence[Assignment], hosts: Mapping[str, str]) -> tuple[int, int, int]:
    """More groups are better; then more that are within a host; then more members."""
    return len(groups), sum(is_local(group, hosts) for group in groups), sum(map(len, groups))


def _split(members: Sequence[str], capacity: Mapping[str, int], n_shards: int) -> list[list[str]]:
    """Successive members. Shards are shared evenly, so a group's least capacity is what counts."""

    def fits(group: Sequence[str]) -> bool:
        return len(group) * min(capacity[member] for member in group) >= n_shards

    groups: list[list[str]] = []
    rest: list[str] = []
    for member in members:
        rest.append(member)
        if fits(rest):
            groups, rest = [*groups, rest], []
    # Those left over take some of the smallest groups' work.
    for member in rest:
        if able := [group for group in groups if fits([*group, member])]:
            min(able, key=len).append(member)
    return groups


def assign(
    group: Sequence[str], serves: Mapping[str, Set[int]], has: Mapping[str, Set[int]], n_shards: int
) -> Assignment:
    """Share out the shards evenly, moving as few as that allows.

    Each member keeps those that it `serves` anyway, so that cached copies only add to them.
    """
    if len(group) == 1:
        return {group[0]: frozenset(range(n_shards))}
    shares = {member: set(serves.get(member, ())) for member in group}
    left = set(range(n_shards)).difference(*shares.values())
    for member, share in shares.items():
        wanted = max(0, n_shards // len(group) - len(share))
        share.update(sorted(left.intersection(has[member]))[:wanted])
        left -= share
    least = [(len(share), member) for member, share in shares.items()]
    heapq.heapify(least)
    for shard in sorted(left):
        count, member = least[0]
        shares[member].add(shard)
        heapq.heapreplace(least, (count + 1, member))
    return {member: frozenset(share) for member, share in shares.items() if share}
