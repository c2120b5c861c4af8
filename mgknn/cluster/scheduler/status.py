"""How an index stands, for people and for probes. Pure: no clock, no I/O."""

from __future__ import annotations

from typing import Any

from mgknn.cluster.scheduler import cache, routes
from mgknn.cluster.scheduler.entry import Entry
from mgknn.cluster.scheduler.membership import Member, Members


def can_answer(entry: Entry, members: Members) -> bool:
    return all(any(members[key].up for key in keys) for keys in entry.holders)


def copies_missing(entry: Entry, members: Members) -> int:
    """Against ``replicas``, capped by the workers that there are."""
    wanted = max(1, min(entry.spec.replicas, sum(not m.leaving for m in members.values())))
    return sum(max(0, wanted - sum(members[key].up for key in keys)) for keys in entry.holders)


def has_last_copies(entry: Entry, member: Member, members: Members) -> bool:
    """Whether a leaving member has a copy that no staying one has yet, but one is to get."""
    return any(
        any(members[key].up for key in entry.placement[shard])
        and all(other.leaving for other in entry.in_reach(shard, members))
        for shard in member.holding(entry.id).held
    )


def status(entry: Entry, members: Members) -> dict[str, Any]:
    """docs/api.md lists the entries."""
    cached, shards = {key: entry.cached(key) for key in members}, []
    for shard, planned in enumerate(entry.placement):
        holders = sorted(entry.in_reach(shard, members), key=lambda member: member.key)
        serving = [member for member in holders if entry.is_served(shard, member)]
        where = {
            "copies": [m for m in holders if m.key in planned or shard not in cached[m.key]],
            "serving": serving,
            "cached": [member for member in serving if shard in cached[member.key]],
        }
        addresses = {name: [member.address for member in some] for name, some in where.items()}
        shards.append({"rows": entry.spec.span(shard), **addresses})
    workers = {}
    for member in members.values():
        holding = member.holding(entry.id)
        each = holding.device and cache.shard_bytes(entry.spec, holding.device.kind)
        workers[member.address or member.key] = {
            "device": holding.device and holding.device.name,
            "state": member.state,
            "answered": dict(holding.answered),
            "cached_bytes": len(cached[member.key] & holding.serving) * (each or 0),
        }
    whole = not copies_missing(entry, members) and all(shard["serving"] for shard in shards)
    return {
        "state": "unavailable" if not can_answer(entry, members) else "ok" if whole else "degraded",
        "shards": shards,
        "groups": [sorted(group) for group in routes.route(entry, members).groups],
        "workers": workers,
        "events": list(entry.events),
    }
