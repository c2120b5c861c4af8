"""A caller's dealings with the writer of an index that changes."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from typing import Any

from mgknn.cluster.client.claim import Claim
from mgknn.cluster.client.link import Link
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.client.snapshot import RemoteSnapshot
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.logs import Head
from mgknn.cluster.protocol.messages import Attempt
from mgknn.cluster.protocol.writer_line import WriterLine
from mgknn.deadline import Deadline
from mgknn.live.writes import Receipt, Write

#: Seconds for which a known version is recent enough to date a write by.
_RECENT = 1.0


class Snapshots:
    """Owns the routes to the large segments of the latest version that it was asked for."""

    def __init__(self, link: Link) -> None:
        self._link, self._segments = link, dict[str, RemoteRows]()

    def of(self, head: Head, index: RemoteRows, lease: str) -> RemoteSnapshot:
        link, known = self._link, self._segments
        segments = self._segments = {
            spec.id: known.get(spec.id) or RemoteRows(spec, link.scheduler, link.limits, link=link)
            for *_, spec in head.sharded
        }
        return RemoteSnapshot(head, index, segments, lease)


class Versions:
    """Owns the latest version that it has heard of, and the line to the writer."""

    def __init__(self, link: Link, index: str) -> None:
        self._link, self._index, self.snapshots = link, index, Snapshots(link)
        self._line = WriterLine(index, link.call_catalog, self._call_worker)
        self.latest: Head | None = None
        self._heard = 0.0
        self._tasks: set[asyncio.Future[Any]] = set()
        #: The question that has been sent, and the one that waits for its answer.
        self._sent: asyncio.Future[Any] | None = None
        self._next: asyncio.Future[Any] | None = None

    async def _call_worker(self, address: str, connect: float, *request: Any) -> Any:
        return await self._link.call_worker(address, Attempt({}, False, connect), *request)

    def _run(self, work: Any, deadline: Deadline) -> Any:
        self._link.refresh()
        with self._link.counting_timeouts(self._index, deadline):
            return self._link.run(work, deadline)

    def head(self, claim: Claim | None, deadline: Deadline) -> Head:
        """It has every write that has returned. The writer's worker vouches for a `claim` too."""
        head: Head = self._run(self._head(claim), deadline)
        return head

    async def _head(self, claim: Claim | None) -> Head:
        # Callers share a question, but none that was sent before they came.
        if self._next is None:
            self._next = calls.in_background(self._ask(), self._tasks)
        head, epoch = await asyncio.shield(self._next)
        if claim and claim.epoch is not None:
            if claim.epoch < epoch:
                await claim.secure()
            claim.epoch = None
        return head  # type: ignore[no-any-return]

    async def _ask(self) -> tuple[Head, int]:
        if self._sent:
            await asyncio.wait([self._sent])
        self._sent, self._next, known = self._next, None, self.latest
        news, epoch = await self._line.call(self._link.limits, "head", known and known.stamp)
        head: Any = news or known
        return self.note(head), epoch

    def note(self, head: Head) -> Head:
        if self.latest is None or head.serial >= self.latest.serial:
            self.latest, self._heard = head, time.monotonic()
        return head

    def write(self, write: Write, deadline: Deadline) -> Receipt:
        async def send() -> Receipt:
            recent = self.latest if time.monotonic() - self._heard < _RECENT else None
            dated = replace(write, after=(recent or await self._head(None)).serial)
            receipt, head = await self._line.call(self._link.limits, "write", dated)
            self.note(head)
            return Receipt(*receipt)

        receipt: Receipt = self._run(send(), deadline)
        return receipt

    def compact(self, wholly: bool, deadline: Deadline) -> None:
        self.note(self._run(self._line.call(self._link.limits, "compact", wholly), deadline))
