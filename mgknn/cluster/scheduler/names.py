"""The catalog's published names. Each change is one step on the scheduler's event loop."""

from __future__ import annotations

import asyncio
import time
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from mgknn.cluster.protocol.faults import PAUSE, Fault, Kind
from mgknn.cluster.protocol.messages import Spec
from mgknn.cluster.scheduler.roster import Publication, Roster
from mgknn.errors import CLOSED
from mgknn.settings import Limits
from mgknn.storage.contents import Header


class Names:
    def __init__(
        self, scheduler: Any, roster: Roster, fresh_reports: Callable[[float], Awaitable[None]]
    ) -> None:
        self._scheduler, self._roster, self._fresh_reports = scheduler, roster, fresh_reports
        self.awaited = roster.awaited

    def index_of(self, name: str) -> str | None:
        return self._roster.published[name].index if name in self._roster.published else None

    async def publish(self, name: str, index: str, header: Header) -> None:
        if index not in self._roster.entries:
            raise Fault(Kind.REFUSED, detail=CLOSED)
        self._roster.entries[index].shared = True
        self._roster.published[name] = Publication(index, header, uuid.uuid4().hex)
        self.awaited.pop(name, None)

    async def unpublish(self, name: str) -> None:
        if not (self._roster.published.pop(name, None) or self.awaited.pop(name, None)):
            raise self._unknown(name)

    async def published(self) -> list[str]:
        return sorted([*self._roster.published, *self.awaited])

    def _unknown(self, name: str) -> Fault:
        names = ", ".join(map(repr, sorted([*self._roster.published, *self.awaited]))) or "none"
        return Fault(Kind.REFUSED, detail=f"No index is published as {name!r}. There are: {names}.")

    async def hold(
        self, name: str, hold: str, client: str, known: str | None, limits: Limits
    ) -> tuple[str, Spec, Header] | str | None:
        """Keep what has the name now, until `hold` is released. Returns its edition, spec and
        header; or None if the caller has them; or the reason why it is still not loaded."""
        end = time.monotonic() + limits.recovery
        while name in self.awaited:
            if time.monotonic() >= end:
                return self.awaited[name]
            await asyncio.sleep(PAUSE)
        if name not in self._roster.published:
            raise self._unknown(name)
        publication = self._roster.published[name]
        entry = self._roster.entries[publication.index]
        assert entry.spec is not None
        if client in self._scheduler.clients:  # Else nothing would ever release it.
            entry.holds[hold] = client
        edition = publication.edition
        return None if known == edition else (edition, entry.spec, publication.header)

    async def overview(self) -> dict[str, Any]:
        """For ``mgknn status``."""
        await self._fresh_reports(1)
        indexes: dict[str, Any] = {
            name: {"state": "loading", "reason": why} for name, why in self.awaited.items()
        }
        for name, publication in self._roster.published.items():
            header = publication.header
            indexes[name] = {
                "kind": header.model.kind if header.model else "Index",
                "rows": header.described.n_rows,
                "width": header.described.width,
                "metric": header.metric.name,
                "copies_missing": self._roster.copies_missing(publication.index),
                **self._roster.status(publication.index),
            }
        return {"workers": len(self._scheduler.workers), "indexes": dict(sorted(indexes.items()))}
