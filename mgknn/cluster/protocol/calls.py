"""Calls between processes that always end.

The callee sends a beat at once, and then one each tick for as long as its work advances. The
caller gives up after a spell with no beat, however long the call has lasted. When the caller hangs
up, the next beat fails and the callee drops the work.
"""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, TypeVar

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.entry_points import Named
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.cluster.protocol.transports.device_buffers import Parcel
from mgknn.errors import Refusal
from mgknn.settings import Limits

T = TypeVar("T")
_BEAT = "beat"
_NOT_RUNNING = "mgknn is not running there: it has restarted, or the index is on another cluster."


class Channel:
    """One exchange with one address. Every failure comes out as a `Fault`."""

    def __init__(
        self, node: Any, address: str, limits: Limits, *, connect: float = 0, silence: float = 0
    ) -> None:
        self._node, self._address, self._limits = node, address, limits
        self._connect, self._silence = connect or limits.stall, silence or limits.stall
        self._quiet, self._accepted = 0.0, False

    async def call(self, op: str, *arguments: object, buffers: bool = False) -> Any:
        """Call a function that the other side offers through `handlers`.

        With `buffers`, CuPy arrays go as device buffers. The function asks the same of its reply
        by returning a `Parcel`.
        """

        async def exchange(comm: Any) -> Any:
            message = {"op": f"mgknn-{op}", "tick": self._limits.tick}
            wrapped = dask_internals.wrap(Parcel(arguments) if buffers else arguments)
            await comm.write({**message, "arguments": wrapped}, on_error="raise")
            while (reply := await comm.read()) == _BEAT:
                self._quiet, self._accepted = 0.0, True
            if not dask_internals.is_wrapped(reply):
                absent = Fault(Kind.UNREACHABLE, self._address, detail=_NOT_RUNNING)
                raise OSError(reply) if self._accepted else absent
            return dask_internals.unwrap(reply)

        outcome = await self.use(exchange)
        if isinstance(outcome, Fault):
            raise outcome.located(self._address)
        return outcome

    async def run(self, function: Callable[..., Any] | Named, *arguments: object) -> Any:
        """Run a quick function on a worker or a nanny."""
        return await self.use(lambda comm: dask_internals.run_remotely(comm, function, *arguments))

    async def use(self, exchange: Callable[[Any], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with dask_internals.connection(self._node, self._address, self._connect) as comm:
                return await exchange(comm)

        task = asyncio.ensure_future(connected())
        try:
            # Silence is counted in ticks, so a pause of this process is not blamed on the other.
            while not await _finishes(task, self._limits.tick):
                self._quiet += self._limits.tick
                if self._quiet >= self._silence:
                    raise Fault(Kind.STALLED if self._accepted else Kind.SILENT, self._address)
            return task.result()
        except OSError:
            # A frozen process takes connections, but lets a TLS handshake time out.
            refused = Kind.SILENT if self._quiet >= 0.75 * self._silence else Kind.UNREACHABLE
            raise Fault(Kind.CRASHED if self._accepted else refused, self._address) from None
        except Fault:
            raise
        except Exception as error:
            raise as_fault(error).located(self._address) from None
        finally:
            abandon(task)


async def _finishes(task: asyncio.Future[Any], seconds: float) -> bool:
    return bool((await asyncio.wait([task], timeout=seconds))[0])


def abandon(task: asyncio.Future[Any]) -> None:
    """Cancel, and leave no unread exception to be logged."""
    if task.cancel():
        task.add_done_callback(abandon)
    elif not task.cancelled():
        task.exception()


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """All the results; at the first failure the rest is dropped."""
    if len(items := list(work)) == 1:
        return [await items[0]]
    tasks = [asyncio.ensure_future(item) for item in items]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            abandon(task)


def as_fault(error: BaseException) -> Fault:
    if isinstance(error, Fault):
        return error.located("")
    if isinstance(error, Refusal):
        return Fault(Kind.REFUSED, detail=str(error))
    return Fault(Kind.RAISED, detail="".join(traceback.format_exception(error)))


def handlers(
    functions: dict[str, Callable[..., Coroutine[Any, Any, Any]]],
    trouble: Callable[[], Fault | None] = lambda: None,
) -> dict[str, Callable[..., Any]]:
    """Dask handlers that serve `Line.call`. They stop beating when `trouble` finds some."""

    def serve(function: Callable[..., Coroutine[Any, Any, Any]]) -> Callable[..., Any]:
        async def handle(comm: Any, tick: float, arguments: Any) -> Any:
            if fault := trouble():
                # Not this request's doing, so it must not count against its crash budget.
                return dask_internals.wrap(Fault(Kind.SILENT, phase=fault.phase))
            arguments = dask_internals.unwrap(arguments)
            try:
                await comm.write(_BEAT)
                outcome = await _beating(comm, tick, function(*arguments), trouble)
            except OSError:
                return dask_internals.NO_REPLY
            return dask_internals.wrap(outcome)

        return handle

    return {f"mgknn-{op}": serve(function) for op, function in functions.items()}


async def _beating(
    comm: Any, tick: float, work: Coroutine[Any, Any, Any], trouble: Callable[[], Fault | None]
) -> Any:
    task = asyncio.ensure_future(work)
    try:
        while not await _finishes(task, tick):
            if fault := trouble():
                return fault
            await comm.write(_BEAT)
    finally:
        abandon(task)
    if task.cancelled():
        return Fault(Kind.UNREACHABLE)
    return as_fault(error) if (error := task.exception()) else task.result()
