"""Waiting for a caller's own Dask tasks, which Dask would do for ever."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from mgknn.cluster.client.link import Link
from mgknn.cluster.protocol import calls
from mgknn.cluster.protocol.readiness import PAUSED, Outage, no_workers
from mgknn.errors import ClusterError
from mgknn.search.monitor import Monitor


async def gather(link: Link, futures: list[Any], monitor: Monitor) -> list[Any]:
    """Their results, unless the workers are gone, paused or stuck for too long."""
    limits = link.limits
    task = asyncio.ensure_future(link.node.gather(futures, asynchronous=True))
    staffed = moving = time.monotonic()
    held_up: set[Any] = set()
    try:
        while not (await asyncio.wait([task], timeout=2 * limits.tick))[0]:
            monitor.progress(sum(future.done() for future in futures), len(futures))
            outage: Outage = await link.call_catalog("outage", link.node.id)
            now, sick = time.monotonic(), outage.trouble
            # A silent worker may be loading the user's data, so it is given the long timeout.
            staffed = now if outage.able or sick else staffed
            stuck = held_up <= outage.held_up and (outage.held_up or not outage.able)
            moving, held_up = moving if sick and stuck else now, outage.held_up
            if now - staffed > limits.recovery:
                cause = f"Worker {outage.paused[0]}: {PAUSED}" if outage.paused else None
                raise ClusterError(cause or no_workers(limits))
            if sick and now - moving > limits.busy + limits.recovery:
                raise ClusterError(
                    f"Dask tasks are held up, because {sick.headline} and has not been "
                    "replaced. Restart it, or let mgknn do so with the setting mgknn.kill."
                )
        return list(task.result())
    finally:
        if not task.done():
            # That ends the gather quietly. Cancelled, it would log a traceback for each task.
            for future in futures:
                future.release()
            await asyncio.wait([task], timeout=limits.tick)
        calls.abandon(task)
