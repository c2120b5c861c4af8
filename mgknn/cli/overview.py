"""The published indexes as text, for ``mgknn status`` and ``mgknn serve``."""

from __future__ import annotations

import time
from typing import Any

from dask.utils import format_bytes

_HEADINGS = (
    *("NAME", "STATE", "KIND", "ROWS", "WIDTH", "METRIC", "SHARDS", "COPIES MISSING"),
    *("VERSION", "DELETED", "WRITTEN", "FOLDER"),
)
#: What a client relies on, by the key of its entry in the overview.
_CONTRACT = {"kind": "kind", "width": "width", "metric": "metric", "p": "p", "ids": "kind of ids"}


def can_answer(index: dict[str, Any]) -> bool:
    return index["state"] in ("ok", "degraded")


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """What attached clients would notice in the `new` index, besides its rows."""
    changes = [
        f"its {what} is {new[key] or 'none'}, where it was {old[key] or 'none'}"
        for key, what in _CONTRACT.items()
        if key in old and key in new and old[key] != new[key]
    ]
    if old.get("writable") and new.get("writable") is False:
        changes.append("it takes no writes without --writable")
    if lost := [
        name for name in old.get("attributes", ()) if name not in new.get("attributes", [name])
    ]:
        changes.append(
            f"it lacks the attribute{'s' * (len(lost) > 1)} {', '.join(map(repr, lost))}"
        )
    return changes


def moment(seconds: float | None) -> str:
    return "never" if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def after_restart(index: dict[str, Any]) -> str | None:
    """A sentence, if a restart of the scheduler would bring back something else."""
    folder, configured = index.get("folder"), index.get("folder_after_restart")
    if configured and configured == folder and index["writable"] > index["writable_after_restart"]:
        return (
            "After a restart of the scheduler it takes no writes, unless the setting "
            "mgknn.serve gives it as {path: ..., writable: true}."
        )
    if configured in (None, folder):
        return None
    return (
        f"A restart of the scheduler brings back {configured}, which its setting mgknn.serve "
        f"names, in place of {folder or 'the present index'}."
    )


def _groups(index: dict[str, Any]) -> str | None:
    cached = sum(worker["cached_bytes"] for worker in index["workers"].values())
    if not cached:
        return None
    return (
        f"Searched by {len(index['groups'])} groups, with {format_bytes(cached)} of cached copies."
    )


def describe(overview: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    notes = []
    for name, index in overview["indexes"].items():
        if "reason" in index:
            facts: list[object] = [""] * (len(_HEADINGS) - 2)
            notes.append(f"{name}: {index['reason']}")
        else:
            facts = [index[key] for key in ("kind", "rows", "width", "metric")]
            facts += [len(index["shards"]), index["copies_missing"], index["version"]]
            facts += [index["deleted"], moment(index["written"]), index["folder"] or "none"]
            latest = index["events"][-3:] if index["state"] != "ok" else []
            notes += [f"{name}: {note}" for note in (_groups(index), after_restart(index)) if note]
            notes += [f"{name}: {event['message']}" for event in latest]
        rows.append((name, index["state"], *map(str, facts)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    heading = f"{overview['workers']} worker{'s' * (overview['workers'] != 1)}"
    return "\n".join([heading, *(table if rows[1:] else ["Nothing is published."]), *notes])
