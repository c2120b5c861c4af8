"""``mgknn status`` as text."""

from __future__ import annotations

from typing import Any

_HEADINGS = "NAME", "STATE", "KIND", "ROWS", "WIDTH", "METRIC", "SHARDS", "COPIES MISSING"


def can_answer(index: dict[str, Any]) -> bool:
    return index["state"] in ("ok", "degraded")


def describe(overview: dict[str, Any]) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    notes = []
    for name, index in overview["indexes"].items():
        if "reason" in index:
            facts: list[object] = [""] * 6
            notes.append(f"{name}: {index['reason']}")
        else:
            facts = [index[key] for key in ("kind", "rows", "width", "metric")]
            facts += [len(index["shards"]), index["copies_missing"]]
            latest = index["events"][-3:] if index["state"] != "ok" else []
            notes += [f"{name}: {event['message']}" for event in latest]
        rows.append((name, index["state"], *map(str, facts)))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    heading = f"{overview['workers']} worker{'s' * (overview['workers'] != 1)}"
    return "\n".join([heading, *(table if rows[1:] else ["Nothing is published."]), *notes])
