"""A process's copy of the catalog, which is never out of date although it is seldom read."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable

from mgknn.http.collections import catalog
from mgknn.http.collections.catalog import Catalog
from mgknn.storage.folder import Folder

#: Seconds for which a process trusts what it read. A change waits as long before it returns, so
#: that every process then knows of it, at no cost to each request.
LEASE = 0.25


class LeasedCatalog:
    def __init__(self, folder: Folder, is_shared: bool) -> None:
        self._folder, self._is_shared = folder, is_shared
        self.latest, self._read_at, self._reading = Catalog(), -math.inf, asyncio.Lock()

    async def get(self) -> Catalog:
        """With every change that has returned."""
        return await self._read_since(time.monotonic() - LEASE)

    async def change(self, edit: Callable[[Catalog], None]) -> None:
        await asyncio.to_thread(catalog.change, self._folder, edit)
        await asyncio.sleep(LEASE * self._is_shared)
        await self._read_since(time.monotonic())

    async def _read_since(self, moment: float) -> Catalog:
        if self._read_at <= moment:
            async with self._reading:
                if self._read_at <= moment:
                    began = time.monotonic()
                    self.latest = await asyncio.to_thread(catalog.read, self._folder, self.latest)
                    self._read_at = began
        return self.latest
