"""A worker's orders for all the indexes that it has yet to settle. No clock, no I/O."""

from __future__ import annotations

from collections.abc import Collection

from mgknn.cluster.protocol.messages import Orders
from mgknn.cluster.scheduler.entry import Entries
from mgknn.cluster.scheduler.membership import Member, Members


def _by_index(member: Member, entries: Entries, members: Members) -> dict[str, Orders]:
    parts = {}
    for index in member.unsettled:
        if (entry := entries.get(index)) is None and index in member.holdings:
            parts[index] = Orders(forget=frozenset([index]))
        elif entry and entry.defined and (part := entry.orders(member, members)) != Orders():
            parts[index] = part
    return parts


def _combined(parts: Collection[Orders], entries: Entries) -> Orders:
    return Orders.combined(parts, {i: entries[i].spec for part in parts for i in part.building})


def pending(member: Member, entries: Entries, members: Members) -> Orders:
    return _combined(_by_index(member, entries, members).values(), entries)


def settled(member: Member, entries: Entries, members: Members) -> Orders:
    """As `pending`, and notes what the member has finished."""
    parts = _by_index(member, entries, members)
    for index in member.unsettled & entries.keys():
        if not (index in parts and parts[index].unload):
            entries[index].unloading.discard(member.key)
    member.unsettled = set(parts)
    return _combined(parts.values(), entries)
