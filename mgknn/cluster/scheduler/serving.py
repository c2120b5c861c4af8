"""Loading and publishing the saved indexes in the setting ``mgknn.serve``."""

from __future__ import annotations

import asyncio
import logging
import uuid
from typing import Any

import dask.config

from mgknn.cluster.protocol import sharding
from mgknn.cluster.protocol.catalog_keys import check_name
from mgknn.cluster.protocol.entry_points import PLUGIN
from mgknn.cluster.protocol.readiness import Readiness, failure
from mgknn.cluster.scheduler.catalog import Catalog
from mgknn.cluster.scheduler.folders import REPLICAS
from mgknn.cluster.scheduler.lifetimes import SCHEDULER
from mgknn.cluster.scheduler.placement import outgrown
from mgknn.settings import Limits
from mgknn.storage import manifest
from mgknn.storage.contents import Contents
from mgknn.storage.folder import Folder, absolute

logger = logging.getLogger("mgknn")

_tasks: dict[str, list[asyncio.Task[None]]] = {}


async def dask_setup(scheduler: Any) -> None:
    await scheduler.register_scheduler_plugin(Catalog(), PLUGIN, idempotent=True)
    plugin, served = scheduler.plugins[PLUGIN], dask.config.get("mgknn.serve") or {}
    if not isinstance(served, dict):
        # Dask only logs a preload's exception, and the scheduler would then pass for ready.
        problem = f"The setting must map names to paths, but is {served!r}."
        plugin.names.expect("mgknn.serve", "")
        plugin.names.explain("mgknn.serve", problem)
        raise ValueError(f"mgknn.serve: {problem}")
    work = []
    for name, entry in served.items():
        options = entry if isinstance(entry, dict) else {"path": entry}
        # Dask leaves the environment's "true" as text.
        path, writable = options.get("path"), str(options.get("writable", False)).lower()
        plugin.names.expect(str(name), _shown(path), writable == "true")
        if options.keys() - {"path", "writable"} or writable not in ("true", "false"):
            problem = f"It must be a path, or {{path: ..., writable: true}}, unlike {entry!r}."
            _failed(plugin, str(name), path, ValueError(problem))
        elif writable == "true":
            work.append(_serve_writable(plugin, str(name), path))
        else:
            work.append(_keep_serving(scheduler, plugin, str(name), path))
    _tasks[scheduler.id] = [asyncio.create_task(each) for each in work]


def _shown(path: object) -> str:
    """What is wrong with a bad one is told when it is loaded."""
    try:
        return absolute(path)
    except (TypeError, ValueError):
        return repr(path)


def dask_teardown(scheduler: Any) -> None:
    for task in _tasks.pop(scheduler.id, ()):
        task.cancel()


async def _serve_writable(plugin: Catalog, name: str, path: Any) -> None:
    """Once it is open it looks after itself."""
    while name in plugin.names.awaited:
        try:
            check_name(name)
            if error := await plugin.folders.serve(name, absolute(path), "auto"):
                raise error
        except Exception as error:
            _failed(plugin, name, path, error)
            await asyncio.sleep(plugin.state.limits.stall)


def _failed(plugin: Catalog, name: str, path: object, error: Exception) -> None:
    if plugin.names.awaited.get(name) != (problem := f"The last attempt failed: {error}"):
        logger.error("mgknn: cannot load %r from %s: %s", name, path, error)
    plugin.names.explain(name, problem)


async def _keep_serving(scheduler: Any, plugin: Catalog, name: str, path: Any) -> None:
    """Until someone unpublishes the name, or publishes something else under it."""
    names, ours, n_shards, cut_for = plugin.names, None, 0, 0
    served: Contents | None = None

    def wanted() -> bool:
        return names.index_of(name) == ours if ours else name in names.awaited

    while wanted():
        limits, index, n_workers = plugin.state.limits, uuid.uuid4().hex, len(scheduler.workers)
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
        except Exception as error:
            _failed(plugin, name, path, error)
            pause = limits.stall
        plugin.release(index, grace=0.0)
        await asyncio.sleep(pause)


async def _load(plugin: Catalog, index: str, contents: Contents, limits: Limits) -> int:
    """Returns the number of shards."""
    n_workers = await plugin.fits.reserve(index, SCHEDULER, limits)
    if isinstance(n_workers, Readiness):
        raise failure(n_workers, limits)
    spec = sharding.plan_contents(index, contents, "auto", REPLICAS, n_workers)
    await plugin.fits.define(spec, sharding.excerpts(contents, spec))
    if (state := await plugin.fits.ready(index, limits)).fault:
        raise failure(state, limits)
    for warning in state.warnings:
        logger.warning("mgknn: %s", warning)
    return spec.n_shards
