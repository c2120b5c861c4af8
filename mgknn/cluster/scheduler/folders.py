"""Folders that the scheduler itself opens for writing, and publishes."""

from __future__ import annotations

import asyncio
import time
import uuid
from dataclasses import replace

from mgknn.cluster.protocol import calls, sharding
from mgknn.cluster.protocol.readiness import Readiness, failure
from mgknn.cluster.scheduler.fits import Fits
from mgknn.cluster.scheduler.lifetimes import SCHEDULER, Lifetimes
from mgknn.cluster.scheduler.logs import Logs
from mgknn.cluster.scheduler.names import Names
from mgknn.cluster.scheduler.state import ClusterState
from mgknn.errors import ClusterError
from mgknn.storage import manifest
from mgknn.storage.folder import Folder

#: Durable copies of what the scheduler serves of its own accord.
REPLICAS = 2


class Folders:
    """Owns the openings under way. Callers share one, since a second would oust the first."""

    def __init__(
        self, state: ClusterState, lifetimes: Lifetimes, fits: Fits, names: Names, logs: Logs
    ) -> None:
        self._state, self._lifetimes, self._fits = state, lifetimes, fits
        self._names, self._logs = names, logs
        self._opening: dict[tuple[str, str], asyncio.Future[Exception | None]] = {}
        self._tasks: set[asyncio.Future[Exception | None]] = set()

    async def serve(self, name: str, folder: str, device: str) -> Exception | None:
        """Returns why it could not, if it could not."""
        log = self._state.logs.get(self._names.index_of(name) or "")
        if log and log.spec.origin == folder and not (log.hopeless or log.ousted):
            return None
        if (key := (name, folder)) not in self._opening:
            task = self._opening[key] = calls.in_background(
                self._open(name, folder, device), self._tasks
            )
            task.add_done_callback(lambda _: self._opening.pop(key))
        return await asyncio.shield(self._opening[key])

    async def _open(self, name: str, folder: str, device: str) -> Exception | None:
        index, limits, before = uuid.uuid4().hex, self._state.limits, self._names.index_of(name)
        try:
            contents = await asyncio.to_thread(manifest.read, Folder(folder))
            header = replace(contents.header, refusal=None)
            if isinstance(
                n_workers := await self._fits.reserve(index, SCHEDULER, limits), Readiness
            ):
                return failure(n_workers, limits)
            await self._fits.define(sharding.plan_log(index, header, device, REPLICAS, folder))
            if isinstance(reply := await self._logs.open_log(index, header, False), Exception):
                return reply
            if self._names.index_of(name) in (before, None):
                await self._names.publish(name, index, header)
        except (ValueError, OSError, ClusterError) as error:
            return error
        finally:
            self._lifetimes.disown(index, time.monotonic())
        return None

    def close(self) -> None:
        for task in list(self._tasks):
            task.cancel()
