"""Calling an index's writer, wherever it is just now."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from mgknn.cluster.protocol.faults import CRASH_BUDGET, PAUSE, Fault, Kind
from mgknn.errors import ClusterError, Refusal, WorkerCrashError
from mgknn.settings import Limits

#: Seconds allowed for connecting at first; each miss doubles it.
_FIRST_CONNECT = 0.5


class WriterLine:
    """Owns the writer's address, and keeps it until a call there fails."""

    def __init__(
        self,
        index: str,
        catalog: Callable[..., Awaitable[Any]],
        worker: Callable[..., Awaitable[Any]],
    ) -> None:
        """Called as ``catalog(op, *arguments)`` and ``worker(address, connect, op, ...)``."""
        self._index, self._catalog, self._worker = index, catalog, worker
        self._address: str | None = None

    async def call(self, limits: Limits, op: str, *arguments: object) -> Any:
        """It is sent again after a fault, so it must be safe to repeat."""
        crashes, waited, misses, fault = list[Fault](), 0.0, 0, None
        while True:
            began = time.monotonic()
            if (address := self._address) is None:
                address = self._address = _raised(await self._catalog("writer", self._index, fault))
            connect = min(limits.stall, _FIRST_CONNECT * 2 ** min(misses, 10))
            try:
                return _raised(
                    await self._worker(address, connect, "writer", self._index, op, *arguments)
                )
            except Fault as caught:
                fault = caught.located(address, op)
            self._address = None if self._address == address else self._address
            if fault.kind is Kind.REFUSED:
                raise Refusal(fault.detail)
            if fault.kind is Kind.RAISED:
                raise ClusterError(f"The index's writer failed: {fault}")
            if fault.kind in (Kind.CRASHED, Kind.STALLED):
                crashes, waited = [*crashes, fault], 0.0
            else:
                await asyncio.sleep(PAUSE * bool(misses))
                waited, misses = waited + min(time.monotonic() - began, limits.stall), misses + 1
            if len(crashes) >= CRASH_BUDGET:
                attempts = "; ".join(each.headline for each in crashes)
                raise WorkerCrashError(
                    f"The index's writer crashed or stalled on all {CRASH_BUDGET} attempts: "
                    f"{attempts}. See those workers' logs for the cause, and their memory limits."
                )
            if waited >= limits.recovery:
                raise ClusterError(
                    "The index's writer could not be reached within mgknn.recovery-timeout "
                    f"({limits.recovery:g} s). Last, {fault.headline}."
                )


def _raised(reply: Any) -> Any:
    """What no other attempt would mend comes as an answer."""
    if isinstance(reply, Exception):
        raise reply
    return reply
