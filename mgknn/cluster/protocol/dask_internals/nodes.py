"""What a client, a scheduler, a worker or a nanny knows, and has no public way to say."""

from __future__ import annotations

import asyncio
import os
import weakref
from contextlib import suppress
from typing import Any

from distributed import Client, Scheduler, Worker, secede
from distributed.core import Status
from distributed.diskutils import WorkSpace
from distributed.utils import thread_state

#: Clients that came with a fork, and so have no thread to run their event loops.
inherited: weakref.WeakSet[Any] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: inherited.update(Client._instances))


class BoundedClient(Client):
    """A client that owns its event loop, and gives up on a frozen scheduler.

    Dask's ``timeout`` does not cover the greeting on a new connection, which a frozen process
    never sends. Dask also leaves the loop's thread running if starting or closing fails.
    """

    def start(self, **keywords: Any) -> None:
        try:
            super().start(callback_timeout=2 * keywords["timeout"], **keywords)
        except BaseException:
            self.close()
            self._loop_runner.stop()
            raise

    def close(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().close(*arguments, **keywords)
        except TimeoutError:  # The scheduler takes no more bytes, so it gets no farewell.
            self.status = "closed"
            self._loop_runner.stop()


def event_loop(node: Any) -> asyncio.AbstractEventLoop:
    """Of a client, scheduler, worker or nanny."""
    loop: asyncio.AbstractEventLoop = node.loop.asyncio_loop
    return loop


def on_loop_of(node: Any) -> bool:
    with suppress(RuntimeError, AttributeError):  # No loop is running, or it has none yet.
        return asyncio.get_running_loop() is event_loop(node)
    return False


def on_loop_of_cluster(scheduler: str) -> bool:
    """Whether this is the thread of that scheduler, or of a worker.

    ``get_worker`` knows only of tasks, and Dask pickles their results on its event loop.
    """
    ours = [each for each in list(Scheduler._instances) if each.status == Status.running]
    return any(map(on_loop_of, [*(s for s in ours if s.address == scheduler), *Worker._instances]))


def scheduler_address(node: Any) -> str:
    return str(node.scheduler.address)


def is_running(node: Any) -> bool:
    """Whether a client or a worker is still in touch with its scheduler."""
    ended = "closing", "closed", Status.closing, Status.closed, Status.failed
    return not (node.status in ended or node in inherited or event_loop(node).is_closed())


def is_paused(scheduler: Any, address: str) -> bool:
    """Whether a worker has so little memory left that Dask lets it start no task, and it has
    none running that could free some."""
    worker = scheduler.workers[address]
    return bool(worker.status == Status.paused and set(worker.executing) <= worker.long_running)


def running_tasks(worker: Any) -> int:
    """Dask's public count is the scheduler's, which lags."""
    return len(worker.state.executing) + len(worker.state.long_running)


def is_idle(worker: Any) -> bool:
    """It runs no task, and is fetching no task's inputs."""
    return not (running_tasks(worker) or worker.state.waiting)


def is_being_scraped(scheduler: Any) -> bool:
    """Whether a ``/metrics`` request is for `scheduler`; those in one process share a registry."""
    from distributed.http.scheduler.prometheus.core import PrometheusHandler

    return any(each.server is scheduler for each in PrometheusHandler._collectors or ())


def leave_room_for_tasks() -> None:
    """Within a task, give its thread's place to the tasks that it is about to wait for.

    It never takes the place back, which could take for ever. An actor has only the one thread.
    """
    if getattr(thread_state, "key", None) and not getattr(thread_state, "actor", False):
        with suppress(KeyError, AttributeError):  # It has seceded already, or is in another pool.
            secede()


async def add_plugin(node: Any, plugin: object, name: str) -> None:
    """Add a plugin to the worker or nanny that this runs on. Dask's public way adds it to all
    of them, and waits for any that is frozen."""
    reply = await node.plugin_add(plugin=plugin, name=name)
    if reply["status"] != "OK":
        node.plugins.pop(name, None)
        raise RuntimeError(f"{reply['traceback_text']}{reply['exception_text']}")


def work_directory(nanny: Any) -> Any:
    """A locked folder in Dask's scratch space, which Dask purges if this process is killed."""
    return WorkSpace(nanny.local_directory).new_work_dir(prefix="mgknn-")
