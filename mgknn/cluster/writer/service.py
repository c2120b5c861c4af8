"""The writers that one worker runs, and the calls that they take."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.logs import Appointment, Head
from mgknn.cluster.protocol.messages import MESSAGE_BYTES, Orders
from mgknn.cluster.writer.host import WorkerHost
from mgknn.errors import ClusterError, Refusal
from mgknn.live import history
from mgknn.live.upkeep import Upkeep
from mgknn.live.writer import Writer
from mgknn.live.writes import Receipt, Write
from mgknn.search.monitor import Monitor
from mgknn.storage import epochs
from mgknn.storage.epochs import Ousted
from mgknn.storage.versions import Version

#: No other attempt would end otherwise, so these are answers.
_FINAL = (ValueError, TypeError, OSError, ClusterError)
_GONE = "The version of the index that this call began on has gone. Call again."


@dataclass(frozen=True)
class _Running:
    """Owns one index's writer, with its host and its upkeep, for one epoch."""

    epoch: int
    host: WorkerHost
    writer: Writer
    upkeep: Upkeep

    def head(self) -> Head:
        return self.host.told(self.writer.state.version)


class Writers:
    """Owns them, by index. It lives on the worker's event loop."""

    def __init__(self, worker: Any, executors: Any, fence: Any, count: Callable[..., None]) -> None:
        self._worker, self._executors, self._fence, self._count = worker, executors, fence, count
        self._running: dict[str, _Running] = {}
        self._orders = Orders()

    async def appoint(self, appointment: Appointment) -> Head | Exception:
        spec = appointment.spec
        self._end(spec.id)
        host = WorkerHost(self._worker, appointment, self._executors)
        if isinstance(state := await self._answer("open", host.open), Exception):
            return state
        writer = Writer(host, state)
        upkeep = Upkeep(writer, spec.origin or "an index", lambda: appointment.limits)
        running = self._running[spec.id] = _Running(appointment.epoch, host, writer, upkeep)
        self.obey(self._orders)
        return running.head()

    async def _answer(self, phase: str, job: Callable[[Monitor], Any]) -> Any:
        def answered(monitor: Monitor) -> Any:
            try:
                return job(monitor)
            except _FINAL as error:
                return error

        return await self._executors.upkeep.run(phase, answered)

    def obey(self, orders: Orders) -> None:
        """Orders that are older than an appointment say nothing of it."""
        self._orders = orders
        for index, running in list(self._running.items()):
            if orders.writers.get(index) != running.epoch <= orders.latest_writer:
                self._end(index)

    def _end(self, index: str) -> None:
        if running := self._running.pop(index, None):
            running.writer.end(Fault(Kind.MOVED))
            running.host.close()

    def close(self) -> None:
        for index in list(self._running):
            self._end(index)

    async def call(self, index: str, op: str, *arguments: Any) -> Any:
        if (running := self._running.get(index)) is None:
            raise Fault(Kind.MOVED)
        try:
            reply = await getattr(self, f"_{op}")(running, *arguments)
        except _FINAL as error:
            reply = error
        except Fault:
            raise
        except BaseException:
            if self._running.get(index) is running:
                raise
            raise Fault(Kind.MOVED) from None
        if isinstance(reply, Ousted):
            log = running.host.log
            if (
                log
                and await self._answer("read", lambda _: epochs.latest_owner(log.folder)) == index
            ):
                # By the next writer of this very index, or by an earlier one that was held up.
                if self._running.get(index) is running:
                    self._end(index)
                raise Fault(Kind.MOVED)
            await running.host.catalog("ousted")
        return reply

    async def _head(self, running: _Running, known: str | None) -> tuple[Head | None, int]:
        """The newest version, unless its stamp is `known`; and the epoch of the names."""
        if not self._fence.in_touch:
            raise Fault(Kind.RENAMED)
        same = running.writer.state.version.stamp == known
        return None if same else running.head(), self._fence.epoch

    async def _write(self, running: _Running, write: Write) -> tuple[Receipt, Head]:
        receipt = await asyncio.wrap_future(running.writer.submit(write))
        self._count(running.host.spec.id, writes=1)
        return receipt, running.head()

    async def _compact(self, running: _Running, wholly: bool) -> Head | Exception:
        return (
            await self._answer("compact", partial(running.upkeep.compact, wholly)) or running.head()
        )

    async def _mend(self, running: _Running) -> None:
        """Bring the log to the workers that should now have it."""
        running.host.mirrors.reconsider()
        step = running.writer.submit(
            lambda state: state.advanced(history.following(state.version), {})
        )
        await asyncio.wrap_future(step)

    async def _parts(self, running: _Running, serial: int, names: list[str]) -> Any:
        """Some of a version's small segments and runs of deletions: as many as fit a message."""
        host = running.host

        def gathered(version: Version, block: Callable[[Any], Any]) -> dict[str, Any]:
            parts, size = {run.name: run for run in version.deleted if run.name in names}, 0
            for segment in version.segments:
                if segment.name in names and size < MESSAGE_BYTES // 2:
                    parts[segment.name], size = block(segment), size + segment.nbytes
            return parts

        def read(monitor: Monitor) -> dict[str, Any]:
            try:
                version = host.version(serial, monitor)
                return gathered(version, lambda segment: host.block(segment, version, monitor))
            except LookupError:
                raise Refusal(_GONE) from None

        if known := host.known(serial):
            parts = gathered(known, lambda segment: host.in_memory(segment.name))
            if all(part is not None for part in parts.values()):
                return parts
        return await self._executors.commits.run("read", read)
