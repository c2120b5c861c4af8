"""Every use of ``distributed``'s semi-internal interface, so that an upgrade touches one module."""

from __future__ import annotations

import asyncio
import os
import pickle
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractContextManager, asynccontextmanager, suppress
from functools import partial, wraps
from typing import Any

from distributed import Client, LocalCluster, Nanny, Scheduler, Worker, secede
from distributed.core import Status, send_recv
from distributed.deploy.cluster import Cluster
from distributed.protocol.serialize import Serialize, Serialized, ToPickle, deserialize
from distributed.utils import thread_state

from mgknn.cluster.protocol.transports import ucx
from mgknn.cluster.protocol.transports.device_buffers import Parcel, is_ucx

#: What a handler returns when there is nobody left to answer.
NO_REPLY = Status.dont_reply
#: Bytes of the largest array that is copied into its message.
_MOST_COPIED = 2**16

#: Clients that came with a fork, and so have no thread to run their event loops.
inherited: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: inherited.update(Client._instances))


def add_handlers(server: Any, handlers: Mapping[str, Callable[..., Any]]) -> None:
    server.handlers.update(handlers)


def add_stream_handler(scheduler: Any, op: str, handler: Callable[..., None]) -> None:
    scheduler.stream_handlers[op] = handler


def send_on_stream(client: Any, op: str, **fields: object) -> None:
    """Send behind the graphs that `client` has submitted. Safe from any thread or finaliser."""
    if client.status == "running" and client not in inherited:
        client._send_to_scheduler({"op": op, **fields})


def event_loop(node: Any) -> asyncio.AbstractEventLoop:
    """Of a client, scheduler, worker or nanny."""
    loop: asyncio.AbstractEventLoop = node.loop.asyncio_loop
    return loop


def on_loop_of(node: Any) -> bool:
    with suppress(RuntimeError, AttributeError):  # No loop is running, or it has none yet.
        return asyncio.get_running_loop() is event_loop(node)
    return False


def on_loop_of_cluster(scheduler: str) -> bool:
    """Whether this is the thread of that scheduler, or of a worker."""
    ours = [each for each in list(Scheduler._instances) if each.status == Status.running]
    return any(map(on_loop_of, [*(s for s in ours if s.address == scheduler), *Worker._instances]))


def leave_room_for_tasks() -> None:
    """Within a task, give its thread's place to the tasks that it is about to wait for.

    It never takes the place back, which could take for ever. An actor has only the one thread.
    """
    if getattr(thread_state, "key", None) and not getattr(thread_state, "actor", False):
        with suppress(KeyError, AttributeError):  # It has seceded already, or is in another pool.
            secede()


def is_paused(scheduler: Any, address: str) -> bool:
    """Whether a worker has so little memory left that Dask lets it start no task, and it has
    none running that could free some."""
    worker = scheduler.workers[address]
    return bool(worker.status == Status.paused and set(worker.executing) <= worker.long_running)


def keep_workers(scheduler: Any, least: Callable[[], int]) -> None:
    """Have an adaptive cluster aim at no fewer workers than that; Dask counts only tasks."""
    original = scheduler.adaptive_target

    @wraps(original)
    def target(*arguments: Any, **keywords: Any) -> int:
        return max(int(original(*arguments, **keywords)), least())

    scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = target


def forget_dead_workers(scheduler: Any) -> None:
    """Dask's work stealing keeps the state of every worker that it has seen, under a count of 0."""
    if stealing := scheduler.extensions.get("stealing"):
        for counts in stealing.in_flight_tasks, stealing.in_flight_occupancy:
            for worker in [worker for worker, count in counts.items() if not count]:
                del counts[worker]


def scheduler_address(node: Any) -> str:
    return str(node.scheduler.address)


def is_running(node: Any) -> bool:
    """Whether a client or a worker is still in touch with its scheduler."""
    ended = "closing", "closed", Status.closing, Status.closed, Status.failed
    return node.status not in ended and node not in inherited


@asynccontextmanager
async def connection(node: Any, address: str, timeout: float) -> AsyncIterator[Any]:
    """A comm from `node`'s pool. After any failure it is cut, so no late message is ever read."""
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
    if address not in pool.available:
        _forget_dead_addresses(pool)
    if not is_ucx(address):
        return await pool.connect(address, timeout=timeout)

    def keep(done: asyncio.Future[Any]) -> None:
        if not (done.cancelled() or done.exception()):
            pool.reuse(address, done.result())

    # UCX's handshake is slow on a busy machine, so one that outlasts the caller serves the next.
    ucx.make_safe()
    task = asyncio.ensure_future(pool.connect(address, timeout=max(timeout, 10)))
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
    """Run an importable function on a worker or a nanny, which it receives as ``dask_worker``."""
    reply = await send_recv(
        comm, op="run", function=pickle.dumps(function), args=pickle.dumps(arguments)
    )
    if reply["status"] == "OK":
        return _deserialized(reply["result"])
    raise RuntimeError(f"{reply['traceback_text']}{reply['exception_text']}")


async def add_scheduler_plugin(comm: Any, plugin: object, name: str) -> None:
    blob = pickle.dumps(plugin)
    await send_recv(comm, op="register_scheduler_plugin", plugin=blob, name=name, idempotent=True)


async def add_plugin(node: Any, plugin: object, name: str) -> None:
    """Add a plugin to the worker or nanny that this runs on."""
    reply = await node.plugin_add(plugin=plugin, name=name)
    if reply["status"] != "OK":
        node.plugins.pop(name, None)
        raise RuntimeError(f"{reply['traceback_text']}{reply['exception_text']}")


def work_directory(node: Any) -> Any:
    """A locked folder in Dask's scratch space, which Dask purges if this process is killed."""
    return node._workspace.new_work_dir(prefix="mgknn-")


def is_being_scraped(scheduler: Any) -> bool:
    """Whether a ``/metrics`` request is for `scheduler`; those in one process share a registry."""
    from distributed.http.scheduler.prometheus.core import PrometheusHandler

    return any(each.server is scheduler for each in PrometheusHandler._collectors or ())


def running_tasks(worker: Any) -> int:
    return len(worker.state.executing) + len(worker.state.long_running)


def surround_users_calls(worker: Any, around: Callable[[], AbstractContextManager[None]]) -> None:
    """Have ``client.run`` and actors' methods enter `around` on this worker."""

    def surrounded(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)  # Dask reads the signature to see whether it takes the comm.
        async def handle(*comm: Any, **message: Any) -> Any:
            with around():
                return await original(*comm, **message)

        return handle

    for op in ("run", "actor_execute"):
        worker.handlers[op] = surrounded(worker.handlers[op])


def surround_retirement(
    scheduler: Any, before: Callable[[str], Awaitable[None]], called_off: Callable[[str], None]
) -> None:
    """Await ``before(address)`` ahead of retiring a worker; Dask has no hook for that."""
    original = scheduler._track_retire_worker

    async def track(ws: Any, *arguments: Any, **keywords: Any) -> Any:
        await before(ws.address)
        outcome = await original(ws, *arguments, **keywords)
        if outcome[1] != "OK":
            called_off(ws.address)
        return outcome

    scheduler._track_retire_worker = track


def spare_restarting_workers(scheduler: Any) -> None:
    """Stop a ``LocalCluster`` around `scheduler` from closing a nanny that is still at work.

    It does that to a nanny which has no worker 15 s after losing one, be it from a slow start or
    a second crash, and the nanny's copies would go with it.
    """
    for cluster in list(LocalCluster._instances):
        if isinstance(cluster, LocalCluster) and cluster.scheduler is scheduler:
            cluster._update_worker_status = partial(_note_status, cluster)  # type: ignore[method-assign]


def _note_status(cluster: Any, op: str, address: Any) -> None:
    name = cluster.scheduler_info["workers"][address]["name"] if op == "remove" else None
    nanny = cluster.workers.get(name)
    if not isinstance(nanny, Nanny):
        type(cluster)._update_worker_status(cluster, op, address)
        return

    def forget_if_closed() -> None:
        if nanny.status == Status.closed and cluster.workers.get(name) is nanny:
            del cluster.workers[name]

    asyncio.get_running_loop().call_later(15, forget_if_closed)
    Cluster._update_worker_status(cluster, op, address)
