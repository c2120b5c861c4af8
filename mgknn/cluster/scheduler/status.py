"""How an index stands, for people and for probes. Pure: no clock, no I/O."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import Any

from mgknn.cluster.scheduler import cache, routes
from mgknn.cluster.scheduler.entry import Entry
from mgknn.cluster.scheduler.log import Log
from mgknn.cluster.scheduler.membership import Member, Members
from mgknn.cluster.scheduler.state import ClusterState


def can_answer(entry: Entry, members: Members) -> bool:
    return all(any(members[key].up for key in keys) for keys in entry.holders)


def _copies_wanted(entry: Entry, members: Members) -> int:
    """``replicas``, capped by the workers that there are."""
    return max(1, min(entry.spec.replicas, sum(not m.leaving for m in members.values())))


def copies_missing(entry: Entry, members: Members) -> int:
    wanted = _copies_wanted(entry, members)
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
    wanted = _copies_wanted(entry, members)
    for shard, planned in enumerate(entry.placement):
        holders = sorted(entry.in_reach(shard, members), key=lambda member: member.key)
        serving = [member for member in holders if entry.is_served(shard, member)]
        durable = [m for m in holders if m.key in planned or shard not in cached[m.key]]
        # A cached copy stays on its disk for as long as a durable one is missing.
        standing_in = [m for m in holders if m not in durable][: max(0, wanted - len(durable))]
        where = {
            "copies": [m for m in holders if m in durable or m in standing_in],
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


def _segments(entry: Entry, state: ClusterState) -> list[tuple[int, int, Entry]]:
    """The large ones of an index that changes, with their positions; or else the index itself."""
    if (log := state.logs.get(entry.id)) is None:
        return [(0, entry.spec.n_rows, entry)]
    sharded = log.head.sharded if log.head else ()
    return [(a, b, state.entries[spec.id]) for a, b, spec in sharded if spec.id in state.entries]


def is_available(entry: Entry, state: ClusterState) -> bool:
    log, members = state.logs.get(entry.id), state.members
    whole = all(can_answer(segment, members) for *_, segment in _segments(entry, state))
    return whole and (log is None or log.has_writer(members))


def all_copies_missing(entry: Entry, state: ClusterState) -> int:
    """The mirrors of a log count as those of one shard."""
    log, members = state.logs.get(entry.id), state.members
    missing = sum(copies_missing(segment, members) for *_, segment in _segments(entry, state))
    if log and not entry.spec.origin:
        missing += max(0, _copies_wanted(entry, members) - len(log.copies(members)))
    return missing


def _small_segments(log: Log, members: Members, copies: list[str | None]) -> list[dict[str, Any]]:
    """Each as a shard, which the workers that have searched the index serve."""
    if log.head is None:
        return []
    small = {start for start, _ in log.head.small}
    starts = sorted(
        [*small, *(each.start for each in log.head.sharded), log.head.summary.n_positions]
    )
    serving = [m.address for m in members.values() if m.up and m.holding(log.spec.id).device]
    where = {"copies": [*filter(None, copies)], "serving": serving, "cached": []}
    return [{"rows": span, **where} for span in pairwise(starts) if span[0] in small]


def whole_status(entry: Entry, state: ClusterState) -> dict[str, Any]:
    """As `status`, of an index that may have segments."""
    found, members = status(entry, state.members), state.members
    if (log := state.logs.get(entry.id)) is None:
        return found
    for start, stop, segment in _segments(entry, state):
        part, n_rows = status(segment, members), segment.spec.n_rows
        for shard in part["shards"]:  # Where rows have been dropped, these are rough.
            shard["rows"] = tuple(start + row * (stop - start) // n_rows for row in shard["rows"])
        for address, worker in part["workers"].items():
            ours = found["workers"][address]
            ours["device"] = ours["device"] or worker["device"]
            ours["answered"] = dict(Counter(ours["answered"]) + Counter(worker["answered"]))
            ours["cached_bytes"] += worker["cached_bytes"]
        found["groups"] = found["groups"] if found["shards"] else part["groups"]
        found["shards"] += part["shards"]
        found["events"] += [event for event in part["events"] if event not in found["events"]]
        found["state"] = part["state"] if found["state"] == "ok" else found["state"]
    found["events"] = sorted(found["events"], key=lambda event: event["time"])[-100:]
    found["writer"] = log.writer[1] if log.writer and log.has_writer(members) else None
    found["mirrors"] = [member.address for member in log.copies(members)]
    found["shards"] += _small_segments(log, members, found["mirrors"] or [found["writer"]])
    found["shards"].sort(key=lambda shard: shard["rows"])
    if not is_available(entry, state):
        return {**found, "state": "unavailable"}
    return (
        {**found, "state": "degraded"} if log.ousted or all_copies_missing(entry, state) else found
    )
