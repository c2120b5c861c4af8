"""The catalog's published names."""

from __future__ import annotations

import asyncio
import logging
import time
import uuid
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any

from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.messages import Lookup
from mgknn.cluster.scheduler.lifetimes import SCHEDULER, Lifetimes
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.cluster.scheduler.watchdog import Watchdog
from mgknn.errors import CLOSED
from mgknn.storage.contents import Header

logger = logging.getLogger("mgknn")


@dataclass(frozen=True)
class Publication:
    """What a name stands for."""

    index: str
    header: Header
    #: Differs each time, since one index can be published again with other parameters.
    edition: str


class Names:
    """Owns the names. Each change is one step on the scheduler's event loop."""

    def __init__(
        self, scheduler: Any, state: ClusterState, lifetimes: Lifetimes, watchdog: Watchdog
    ) -> None:
        self._scheduler, self._state = scheduler, state
        self._lifetimes, self._watchdog = lifetimes, watchdog
        self.publications: dict[str, Publication] = {}
        #: Names that the scheduler is to serve but cannot yet, and why.
        self.awaited: dict[str, str] = {}
        #: The folder that the setting ``mgknn.serve`` gives each name, and whether it is writable.
        self.configured: dict[str, tuple[str, bool]] = {}
        self._fences: set[asyncio.Future[None]] = set()

    def index_of(self, name: str) -> str | None:
        return self.publications[name].index if name in self.publications else None

    def expect(self, name: str, folder: str, writable: bool = False) -> None:
        self.awaited[name], self.configured[name] = f"{folder} is being loaded.", (folder, writable)

    def explain(self, name: str, problem: str) -> None:
        """Why an awaited name is still not served."""
        if name in self.awaited:
            self.awaited[name] = problem

    async def publish(self, name: str, index: str, header: Header) -> None:
        if (index := self._state.current(index)) not in self._state.entries:
            raise Fault(Kind.REFUSED, detail=CLOSED)
        old, edition = self.publications.get(name), uuid.uuid4().hex
        self._lifetimes.hold(index, edition, SCHEDULER)
        self.publications[name] = Publication(index, header, edition)
        self.awaited.pop(name, None)
        origin = self._state.entries[index].spec.origin
        logger.info("mgknn: serving %s as %r", origin or "an index", name)
        if old:
            await self._withdraw(old)

    async def unpublish(self, name: str) -> None:
        if old := self.publications.pop(name, None):
            logger.info("mgknn: unpublished %r", name)
            await self._withdraw(old)
        elif not self.awaited.pop(name, None):
            raise self._unknown(name)

    def redirect(self, fitted: str, index: str) -> Awaitable[None]:
        """To the index that a fitted one has become. The wait is as for a new edition."""
        moved = {name: old for name, old in self.publications.items() if old.index == fitted}
        for name, old in moved.items():
            new = self.publications[name] = Publication(index, old.header, uuid.uuid4().hex)
            self._lifetimes.hold(index, new.edition, SCHEDULER)
            self._lifetimes.release(old.edition, time.monotonic())
        return self._watchdog.fence() if moved else asyncio.sleep(0)

    async def _withdraw(self, old: Publication) -> None:
        """Returns once no new call gets the old edition. It goes on if the caller hangs up."""
        fence = self._watchdog.fence()

        async def release() -> None:
            await fence
            self._lifetimes.release(old.edition, time.monotonic())

        await asyncio.shield(calls.in_background(release(), self._fences))

    async def published(self) -> list[str]:
        return sorted([*self.publications, *self.awaited])

    def _unknown(self, name: str) -> Fault:
        names = ", ".join(map(repr, sorted([*self.publications, *self.awaited]))) or "none"
        return Fault(Kind.REFUSED, detail=f"No index is published as {name!r}. There are: {names}.")

    async def hold(self, name: str, hold: str, client: str, known: str | None) -> Lookup | str:
        """Keep what has the name now, until `hold` is released; or say why it is not loaded yet."""
        if name in self.awaited:
            return self.awaited[name]
        if name not in self.publications:
            raise self._unknown(name)
        publication = self.publications[name]
        await self.keep(publication.index, hold, client)
        spec, edition = self._state.entries[publication.index].spec, publication.edition
        news = None if known == edition else (spec, publication.header)
        return Lookup(edition, self._watchdog.epoch, news)

    async def keep(self, index: str, hold: str, client: str) -> None:
        """An index that has or had a name, if it is still there."""
        # Nothing would ever release the hold of a client that has gone.
        if index in self._state.entries and client in self._scheduler.clients:
            self._lifetimes.hold(index, hold, client)
