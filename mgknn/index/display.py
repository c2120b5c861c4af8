"""An index's status as HTML. Every value is escaped, since workers and devices name themselves."""

from __future__ import annotations

from collections.abc import Iterable
from html import escape
from typing import Any

from dask.utils import format_bytes

_HEADINGS = "Worker", "Device", "Health", "Shards served", "Rows served", "Spare copies", "Cached"


def notice(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def table(status: dict[str, Any]) -> str:
    shards, rows = status["shards"], [_row("th", _HEADINGS)]
    for address, worker in status["workers"].items():
        serving = [shard for shard in shards if address in shard["serving"]]
        served = [shard["rows"] for shard in serving if address not in shard["cached"]]
        idle = (s for s in shards if address not in s["serving"] or address in s["cached"])
        spare = sum(address in shard["copies"] for shard in idle)
        counts = len(served), f"{sum(stop - start for start, stop in served):,}", spare
        cells = address, worker["device"] or "", worker["state"], *counts
        rows.append(_row("td", (*cells, format_bytes(worker["cached_bytes"]))))
    groups, plural = len(status["groups"]), "s" * (len(shards) != 1)
    caption = (
        f"mgknn.Index: {status['rows']:,} rows of {status['width']:,}, {status['metric']}, "
        f"in {len(shards)} shard{plural}{f' and {groups} groups' * (groups > 1)}: {status['state']}"
    )
    return f"<table><caption>{escape(caption)}</caption>{''.join(rows)}</table>"


def _row(tag: str, cells: Iterable[object]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(str(cell))}</{tag}>' for cell in cells)}</tr>"
