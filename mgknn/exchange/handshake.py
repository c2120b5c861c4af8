"""Making it safe to give up on a UCX connection half way, which a deadline or a crash does.

UCXX 0.52 leaves the handshake's receive posted and frees its buffer. When the peer's 16 bytes do
arrive, they corrupt the heap.

Under Python 3.11 it also loses a cancellation that comes just as one of its steps ends. Dask then
dials on, and if it closes meanwhile it raises half way through, which leaves its files behind.
"""

from __future__ import annotations

import asyncio
import functools
import importlib
from collections import deque
from typing import Any

#: Their frames hold the buffers, while UCX gets round to cancelling the receives.
_failures: deque[BaseException] = deque(maxlen=64)


@functools.cache
def patch() -> None:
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
