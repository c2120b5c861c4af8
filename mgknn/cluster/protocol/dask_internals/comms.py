"""Messages of our own, on Dask's connections."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Any

from distributed.core import Status, send_recv
from distributed.protocol.serialize import Serialize, Serialized, ToPickle, deserialize

from mgknn.cluster.protocol import transports
from mgknn.cluster.protocol.dask_internals import support
from mgknn.cluster.protocol.dask_internals.nodes import inherited, scheduler_address
from mgknn.cluster.protocol.transports.device_buffers import Parcel, connect_timeout, is_ucx

#: What a handler returns when there is nobody left to answer.
NO_REPLY = Status.dont_reply
#: Bytes of the largest array that is copied into its message.
_MOST_COPIED = 2**16


def add_handlers(server: Any, handlers: Mapping[str, Callable[..., Any]]) -> None:
    """Offer calls of our own. ``client.run`` cannot send signs of life, or be dropped."""
    support.check()
    server.handlers.update(handlers)


def add_stream_handler(scheduler: Any, op: str, handler: Callable[..., None]) -> None:
    """Receive what `send_on_stream` sends."""
    scheduler.stream_handlers[op] = handler


def send_on_stream(client: Any, op: str, **fields: object) -> None:
    """Send behind the graphs that `client` has submitted. Safe from any thread or finaliser.

    Dask's public calls take another connection, and so could overtake those graphs.
    """
    if client.status == "running" and client not in inherited:
        client._send_to_scheduler({"op": op, **fields})


@asynccontextmanager
async def connection(node: Any, address: str, timeout: float) -> AsyncIterator[Any]:
    """A comm from `node`'s pool. After any failure it is cut, so no late message is ever read.

    Dask's own calls read one reply, and wait for it without a limit.
    """
    try:
        comm = await _connect(node.rpc, address, timeout)
    except RuntimeError as error:  # The pool has been closed.
        raise OSError(str(error)) from error
    try:
        yield comm
    except BaseException:
        comm.abort()
        raise
    finally:
        node.rpc.reuse(address, comm)


def _forget_dead_addresses(pool: Any) -> None:
    """Dask tells no client's pool that a worker has gone, so it would keep the closed comms."""
    for address in {*pool.available, *pool.occupied}:
        in_use = pool.occupied.get(address) or pool._connecting.get(address)
        if not in_use and all(comm.closed() for comm in pool.available.get(address, ())):
            pool.remove(address)


async def _connect(pool: Any, address: str, timeout: float) -> Any:
    transports.make_safe()
    if address not in pool.available:
        _forget_dead_addresses(pool)
    if not is_ucx(address):
        return await pool.connect(address, timeout=timeout)

    def keep(done: asyncio.Future[Any]) -> None:
        if not (done.cancelled() or done.exception()):
            pool.reuse(address, done.result())

    # A handshake that outlasts the caller serves the next.
    task = asyncio.ensure_future(pool.connect(address, timeout=connect_timeout(address, timeout)))
    try:
        return await asyncio.wait_for(asyncio.shield(task), timeout)
    except BaseException:
        task.add_done_callback(keep)
        raise


async def end_heartbeats(worker: Any) -> None:
    """A closing worker logs a traceback if it cuts one short, so wait briefly for the last."""
    if worker.status == Status.closing:
        worker.periodic_callbacks["heartbeat"].stop()
        pool, scheduler = worker.rpc, scheduler_address(worker)
        for _ in range(50):
            await asyncio.sleep(0.01)
            if not (pool.occupied.get(scheduler) or pool._connecting.get(scheduler)):
                return


def wrap(value: object) -> bytes | list[Any]:
    """One pickle, which costs Dask least; but large arrays travel as frames, with no copy."""
    if isinstance(value, Parcel):
        return [Serialize(value)]
    # What plain pickle cannot send, or would send only by name, is left to Dask too.
    with suppress(Exception):
        whole = pickle.dumps(value, protocol=5, buffer_callback=_require_small)
        if b"__main__" not in whole:
            return whole
    return [ToPickle(value)]


def _require_small(buffer: pickle.PickleBuffer) -> bool:
    if memoryview(buffer).nbytes > _MOST_COPIED:
        raise BufferError
    return True


def is_wrapped(reply: object) -> bool:
    """Dask's own replies, to a message that it could not hand over, are not."""
    return isinstance(reply, bytes | list | tuple)


def unwrap(wrapped: Any) -> Any:
    return pickle.loads(wrapped) if isinstance(wrapped, bytes) else _deserialized(wrapped[0])


def _deserialized(value: Any) -> Any:
    """A scheduler's comms leave some values serialised, and in-process ones leave them wrapped."""
    if isinstance(value, Serialized):
        return deserialize(value.header, value.frames)
    return value.data if isinstance(value, ToPickle | Serialize) else value


async def run_remotely(comm: Any, function: object, *arguments: object) -> Any:
    """Run an importable function on a worker or a nanny, which it receives as ``dask_worker``.

    As ``Client.run``, but from any node, and on a comm that can be given up.
    """
    reply = await send_recv(
        comm, op="run", function=pickle.dumps(function), args=pickle.dumps(arguments)
    )
    if reply["status"] == "OK":
        return _deserialized(reply["result"])
    raise RuntimeError(f"{reply['traceback_text']}{reply['exception_text']}")


async def add_scheduler_plugin(comm: Any, plugin: object, name: str) -> None:
    """As ``Client.register_plugin``, but from a worker too, and on a comm that can be given up."""
    blob = pickle.dumps(plugin)
    await send_recv(comm, op="register_scheduler_plugin", plugin=blob, name=name, idempotent=True)
