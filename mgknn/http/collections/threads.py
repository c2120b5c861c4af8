"""Blocking work, kept off the event loop."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")


class Threads:
    """Work waits here rather than in the pool, which would keep what has been cancelled."""

    def __init__(self, count: int, name: str) -> None:
        self._pool, self._free = ThreadPoolExecutor(count, name), asyncio.Semaphore(count)

    async def run(self, function: Callable[[threading.Event], T]) -> T:
        """The function gets an event that is set once nobody waits for it."""
        await self._free.acquire()
        loop, cancelled = asyncio.get_running_loop(), threading.Event()

        def release(_: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._free.release)

        work = self._pool.submit(function, cancelled)
        work.add_done_callback(release)
        try:
            return await asyncio.wrap_future(work)
        finally:
            cancelled.set()
