"""Calls between processes that always end.

The callee sends a beat at once, and then one each tick for as long as its work advances. The
caller gives up after a spell with no beat, however long the call has lasted. When the caller hangs
up, the next beat fails and the callee drops the work.
"""

from __future__ import annotations

import asyncio
import traceback
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from functools import partial
from typing import Any, TypeVar

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.entry_points import Named
from mgknn.cluster.protocol.faults import PAUSE, Fault, Kind
from mgknn.cluster.protocol.transports.device_buffers import Parcel
from mgknn.errors import Refusal
from mgknn.settings import Limits

T = TypeVar("T")
_BEAT = "beat"
_NOT_RUNNING = "mgknn is not running there: it has restarted, or the index is on another cluster."


class Channel:
    """Owns one exchange with one address. Every failure comes out as a `Fault`.

    While the other side has yet to take the call on, `outdated` is asked whether to wait for it.
    """

    def __init__(
        self,
        node: Any,
        address: str,
        limits: Limits,
        *,
        connect: float = 0,
        silence: float = 0,
        outdated: Callable[[str], bool] | None = None,
    ) -> None:
        self._node, self._address, self._limits = node, address, limits
        self._connect, self._silence = connect or limits.stall, silence or limits.stall
        self._outdated, self._quiet, self._accepted = outdated, 0.0, False

    async def call(self, op: str, *arguments: object, buffers: bool = False) -> Any:
        """Call a function that the other side offers through a `Service`.

        With `buffers`, CuPy arrays go as device buffers. The function asks the same of its reply
        by returning a `Parcel`.
        """

        async def exchange(comm: Any) -> Any:
            message = {"op": f"mgknn-{op}", "tick": self._limits.tick}
            wrapped = dask_internals.wrap(Parcel(arguments) if buffers else arguments)
            await dask_internals.send(comm, {**message, "arguments": wrapped})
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

    @property
    def _tick(self) -> float:
        doubtful = self._outdated and not self._accepted
        return min(self._limits.tick, 2 * PAUSE) if doubtful else self._limits.tick

    async def use(self, exchange: Callable[[Any], Awaitable[T]]) -> T:
        async def connected() -> T:
            async with dask_internals.connection(self._node, self._address, self._connect) as comm:
                return await exchange(comm)

        task = asyncio.ensure_future(connected())
        try:
            # Silence is counted in ticks, so a pause of this process is not blamed on the other.
            while not await _finishes(task, tick := self._tick):
                self._quiet += tick
                if self._quiet >= self._silence:
                    raise Fault(Kind.STALLED if self._accepted else Kind.SILENT, self._address)
                if self._outdated and not self._accepted and self._outdated(self._address):
                    raise Fault(Kind.REROUTED, self._address)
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


def in_background(work: Awaitable[T], tasks: set[asyncio.Future[T]]) -> asyncio.Future[T]:
    """Start work whose outcome nobody has to read. `tasks` holds it until it ends."""
    tasks.add(task := asyncio.ensure_future(work))
    task.add_done_callback(tasks.discard)
    task.add_done_callback(abandon)
    return task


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


class Service:
    """Owns the functions that one process offers. Calls stop beating when there is `trouble`."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Coroutine[Any, Any, Any]]],
        trouble: Callable[[], Fault | None] = lambda: None,
    ) -> None:
        self._functions, self._trouble = functions, trouble

    @property
    def handlers(self) -> dict[str, Callable[..., Any]]:
        """Dask handlers that serve `Channel.call`."""

        def serve(op: str) -> Callable[..., Any]:
            async def handle(comm: Any, tick: float, arguments: Any) -> Any:
                beat, given = partial(comm.write, _BEAT), dask_internals.unwrap(arguments)
                try:
                    return dask_internals.wrap(await self._outcome(op, given, tick, beat))
                except OSError:
                    return dask_internals.NO_REPLY

            return handle

        return {f"mgknn-{op}": serve(op) for op in self._functions}

    async def call(self, address: str, tick: float, op: str, *arguments: object) -> Any:
        """As `Channel.call`, for a caller on this event loop, whose own `address` this is."""
        if isinstance(outcome := await self._outcome(op, arguments, tick, _no_beat), Fault):
            raise outcome.located(address)
        return outcome

    async def _outcome(
        self, op: str, arguments: Iterable[object], tick: float, beat: Callable[[], Awaitable[Any]]
    ) -> Any:
        if fault := self._trouble():
            # Not this request's doing, so it must not count against its crash budget.
            return Fault(Kind.SILENT, phase=fault.phase)
        await beat()
        task = asyncio.ensure_future(self._functions[op](*arguments))
        try:
            while not await _finishes(task, tick):
                if fault := self._trouble():
                    return fault
                await beat()
        finally:
            abandon(task)
        if task.cancelled():
            return Fault(Kind.UNREACHABLE)
        return as_fault(error) if (error := task.exception()) else task.result()


async def _no_beat() -> None:
    pass
