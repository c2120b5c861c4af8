"""Making it safe to stop a Dask server that listens over UCX.

UCX and UCXX 0.52 both use a listener that is being freed if someone dials it just then, and a
closing cluster is dialled by its own parts.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import inspect
from collections.abc import Callable
from typing import Any

from distributed.comm import CommClosedError

#: Seconds without a caller after which a stopped listener is freed.
QUIET = 2.0

_lingering: dict[Any, asyncio.Task[None]] = {}


@functools.cache
def patch(kind: Any) -> None:
    """Stopped listeners of this class hang up on callers, and are freed once none comes."""
    original = kind.stop

    @functools.wraps(original)
    def stop(listener: Any) -> None:
        # A port that was asked for by number may be wanted again at once.
        if listener.ucxx_server is None or listener._input_port or not _in_a_loop():
            original(listener)
        elif listener not in _lingering:
            _linger(listener, original)

    kind.stop = stop


def _in_a_loop() -> bool:
    try:
        return bool(asyncio.get_running_loop())
    except RuntimeError:
        return False


def _linger(listener: Any, stop: Callable[[Any], None]) -> None:
    dialled = True

    async def hang_up(comm: Any) -> None:
        nonlocal dialled
        dialled = True
        comm.abort()
        raise CommClosedError

    async def wait() -> None:
        nonlocal dialled
        while dialled:
            dialled = False
            await asyncio.sleep(QUIET)

    def free(task: asyncio.Task[None]) -> None:
        del _lingering[listener]
        stop(listener)

    listener.on_connection = hang_up
    # An event loop that ends sooner cancels the task, and so frees the listener too.
    _lingering[listener] = asyncio.create_task(wait())
    _lingering[listener].add_done_callback(free)


def keep(worker: Any) -> None:
    """For a closing worker whose process ends too soon for them to linger: never free them."""

    def stop(listener: Any, server: Any) -> None:
        inspect.unwrap(type(listener).stop)(listener)
        listener.ucxx_server = server  # It asks for the port before it hangs up on a caller.

    for listener in worker.listeners:
        if server := getattr(listener, "ucxx_server", None):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
            listener.stop = functools.partial(stop, listener, server)
