"""Guarding a process against UCXX's crashes.

**Giving up on a connection half way**, which a deadline or a crash does. UCXX 0.52 leaves the
handshake's receive posted and frees its buffer. When the peer's 16 bytes do arrive, they corrupt
the heap. Under Python 3.11 it also loses a cancellation that comes just as one of its steps ends.
Dask then dials on, and if it closes meanwhile it raises half way through, which leaves its files.

**Stopping a server.** UCX and UCXX 0.52 both use a listener that is being freed if someone dials it
just then, and a closing cluster is dialled by its own parts.
"""

from __future__ import annotations

import asyncio
import ctypes
import functools
import importlib
import inspect
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from distributed.comm import CommClosedError

#: Their frames hold the buffers, while UCX gets round to cancelling the receives.
_failures: deque[BaseException] = deque(maxlen=64)
#: Seconds without a caller after which a stopped listener is freed.
QUIET = 2.0

_lingering: dict[Any, asyncio.Task[None]] = {}


def make_safe() -> None:
    """If this process uses UCX. Repeating it is harmless."""
    if _imported("ucxx"):
        _patch_handshake()
    if comms := _imported("distributed_ucxx.ucxx"):
        patch_listeners(comms.UCXXListener)


def _imported(name: str) -> Any:
    """Waits for a thread that is still importing it. To import its parts meanwhile breaks both."""
    return sys.modules.get(name) and importlib.import_module(name)


@functools.cache
def _patch_handshake() -> None:
    for name in ("application_context", "listener"):
        module: Any = importlib.import_module(f"ucxx._lib_async.{name}")
        module.exchange_peer_info = functools.partial(_shake, module.exchange_peer_info)


async def _shake(original: Any, endpoint: Any, **options: Any) -> Any:
    task: Any = asyncio.current_task()
    earlier = task.cancelling()
    try:
        peer = await original(endpoint=endpoint, **options)
        if task.cancelling() > earlier:
            raise asyncio.CancelledError
        return peer
    except BaseException as error:
        _failures.append(error)
        endpoint.close_blocking(period=10**9, max_attempts=1)
        # For a listener, a caller that hangs up is nothing to log a traceback for.
        if options["listener"] or task.cancelling() > earlier:
            raise asyncio.CancelledError from None
        raise


@functools.cache
def patch_listeners(kind: Any) -> None:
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


def keep_listeners(worker: Any) -> None:
    """For a closing worker whose process ends too soon for them to linger: never free them."""

    def stop(listener: Any, server: Any) -> None:
        inspect.unwrap(type(listener).stop)(listener)
        listener.ucxx_server = server  # It asks for the port before it hangs up on a caller.

    for listener in worker.listeners:
        if server := getattr(listener, "ucxx_server", None):
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(server))
            listener.stop = functools.partial(stop, listener, server)
