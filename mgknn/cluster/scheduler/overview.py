"""How each published index stands, for ``mgknn status`` and ``mgknn info``. No clock, no I/O."""

from __future__ import annotations

from typing import Any

from mgknn.arrow import ID
from mgknn.cluster.scheduler import status
from mgknn.cluster.scheduler.names import Names
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.live.snapshot import Summary


def indexes(state: ClusterState, names: Names) -> dict[str, Any]:
    found: dict[str, Any] = {
        name: {"state": "loading", "reason": why} for name, why in names.awaited.items()
    }
    for name, publication in names.publications.items():
        header, entry = publication.header, state.entries[publication.index]
        log = state.logs.get(entry.id)
        now = log.head.summary if log and log.head else Summary.first(header)
        types = {field.name: str(field.type) for field in now.schema or ()}
        ids = types.pop(ID, None)
        configured, writable = names.configured.get(name, (None, False))
        found[name] = {
            "kind": header.model.kind if header.model else "Index",
            "rows": now.n_rows,
            **header.form,
            "metric": header.metric.name,
            "p": header.metric.p or None,
            "ids": ids and ("text" if "string" in ids else "integer"),
            "attributes": types,
            "folder": entry.spec.origin or None,
            "folder_after_restart": configured,
            "writable_after_restart": writable,
            "writable": not (header.refusal or (log and log.ousted)),
            "version": now.number,
            "deleted": now.n_deleted,
            "written": now.written,
            "copies_missing": status.all_copies_missing(entry, state),
            **status.whole_status(entry, state),
        }
    return dict(sorted(found.items()))
