"""Dask tasks that wait for workers which are not there to run them."""

from __future__ import annotations

import math
from typing import Any

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.catalog_keys import lease_key
from mgknn.cluster.protocol.readiness import PAUSED, Outage, no_workers
from mgknn.cluster.scheduler.fits import paused_workers
from mgknn.cluster.scheduler.state import ClusterState


class Outages:
    """Owns the time since which lazy results have had no worker."""

    def __init__(self, scheduler: Any, state: ClusterState) -> None:
        self._scheduler, self._state, self._since = scheduler, state, math.inf

    async def outage(self, client: str) -> Outage:
        """For a caller that waits for tasks of its own."""
        members, paused = self._state.members.values(), paused_workers(self._scheduler)
        able = any(member.up and member.address not in paused for member in members)
        trouble, held_up = None, set[Any]()
        for member in members:
            if member.trouble and member.address:
                keys = dask_internals.keys_held_up(self._scheduler, member.address, client)
                trouble, held_up = (
                    member.trouble if keys or not trouble else trouble,
                    held_up | keys,
                )
        return Outage(able, paused, trouble, held_up)

    def tick(self, now: float) -> None:
        """Cancel lazy results that have had no worker for too long. Dask would wait for ever."""
        scheduler, limits = self._scheduler, self._state.limits
        if any(not dask_internals.is_paused(scheduler, worker) for worker in scheduler.workers):
            self._since = math.inf
            return
        pins = [pin for log in self._state.logs.values() for pin in log.pins]
        leases = map(lease_key, [*self._state.entries, *pins])
        waiting = dask_internals.awaited_keys(scheduler, leases)
        self._since = min(self._since, now) if waiting else math.inf
        if now - self._since > limits.recovery:
            paused = next(iter(scheduler.workers), None)
            cause = f"Worker {paused}: {PAUSED}" if paused else no_workers(limits)
            dask_internals.cancel(scheduler, waiting, cause)
