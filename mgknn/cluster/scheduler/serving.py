"""Loading and publishing the saved indexes in the setting ``mgknn.serve``."""

from __future__ import annotations

import asyncio
import logging
import uuid
from typing import Any

import dask.config

from mgknn.cluster.protocol import sharding
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.messages import Readiness, check_name, failure
from mgknn.cluster.scheduler import catalog
from mgknn.cluster.scheduler.catalog import Catalog
from mgknn.cluster.scheduler.placement import outgrown
from mgknn.settings import Limits
from mgknn.storage import manifest
from mgknn.storage.contents import Contents
from mgknn.storage.folder import Folder, absolute

logger = logging.getLogger("mgknn")

_REPLICAS = 2
_tasks: dict[str, list[asyncio.Task[None]]] = {}


async def dask_setup(scheduler: Any) -> None:
    await scheduler.register_scheduler_plugin(Catalog(), PLUGIN, idempotent=True)
    plugin, served = scheduler.plugins[PLUGIN], dask.config.get("mgknn.serve") or {}
    if not isinstance(served, dict):
        # Dask only logs a preload's exception, and the scheduler would then pass for ready.
        problem = f"The setting must map names to paths, but is {served!r}."
        plugin.names.awaited["mgknn.serve"] = problem
        raise ValueError(f"mgknn.serve: {problem}")
    plugin.names.awaited.update(dict.fromkeys(map(str, served), "It is being loaded."))
    work = [_keep_serving(scheduler, plugin, str(name), path) for name, path in served.items()]
    _tasks[scheduler.id] = [asyncio.create_task(each) for each in work]


def dask_teardown(scheduler: Any) -> None:
    for task in _tasks.pop(scheduler.id, ()):
        task.cancel()


async def _keep_serving(scheduler: Any, plugin: Catalog, name: str, path: str) -> None:
    """Until someone unpublishes the name, or publishes something else under it."""
    names, ours, n_shards, cut_for = plugin.names, None, 0, 0
    served: Contents | None = None

    def wanted() -> bool:
        return names.index_of(name) == ours if ours else name in names.awaited

    while wanted():
        limits, index, n_workers = Limits.current(), uuid.uuid4().hex, len(scheduler.workers)
        pause = 4 * limits.tick
        try:
            check_name(name)
            # What is being served stays as it is, whatever has been saved to the path since, for as
            # long as its rows can be had.
            contents = served
            if not (ours and contents) or plugin.is_stranded(ours):
                contents = await asyncio.to_thread(manifest.read, Folder(absolute(path)))
            # Workers join one by one, and the first of them cannot tell how many will follow.
            if (
                not served
                or contents.parts != served.parts
                or outgrown(n_shards, cut_for, n_workers)
            ):
                cut_for = n_workers
                n_shards = await _load(plugin, index, contents, limits)
                if wanted():
                    await names.publish(name, ours := index, (served := contents).header)
                    logger.info("mgknn: serving %s as %r", contents.url, name)
        except Exception as error:
            if names.awaited.get(name) != (problem := f"The last attempt failed: {error}"):
                logger.error("mgknn: cannot load %r from %s: %s", name, path, error)
            if name in names.awaited:
                names.awaited[name] = problem
            pause = limits.stall
        plugin.release(index, grace=0.0)
        await asyncio.sleep(pause)


async def _load(plugin: Catalog, index: str, contents: Contents, limits: Limits) -> int:
    """Returns the number of shards."""
    n_workers = await plugin.reserve(index, catalog.SCHEDULER, limits)
    if isinstance(n_workers, Readiness):
        raise failure(n_workers, limits)
    spec = sharding.plan_contents(index, contents, "auto", _REPLICAS, n_workers)
    await plugin.define(spec, sharding.excerpts(contents, spec))
    if (state := await plugin.ready(index, limits)).fault:
        raise failure(state, limits)
    for warning in state.warnings:
        logger.warning("mgknn: %s", warning)
    return spec.n_shards
