"""Between files and a cluster. The workers read and write; no row passes through the client."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import dask
from distributed import Client

from mgknn.cluster.client import fit
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.protocol import sharding
from mgknn.deadline import Deadline
from mgknn.search.monitor import Monitor
from mgknn.storage import draft
from mgknn.storage.contents import Contents, Excerpt, Header
from mgknn.storage.draft import Draft
from mgknn.storage.folder import Folder
from mgknn.storage.shardfiles import SavedShard

#: Shards being saved at once, each of which takes a connection.
_IN_FLIGHT = 64


def load(
    client: Client, contents: Contents, device: str, replicas: int, deadline: Deadline
) -> RemoteShards:
    shards = RemoteShards(client, deadline)
    try:
        spec = sharding.plan_contents(
            shards.id, contents, device, replicas, fit.reserve(shards, deadline)
        )
        shards.define(spec, deadline, sharding.excerpts(contents, spec))
        fit.await_shards(shards, deadline)
    except BaseException:
        shards.abandon()
        raise
    return shards


def open_log(
    client: Client,
    header: Header,
    folder: Folder | None,
    device: str,
    replicas: int,
    deadline: Deadline,
) -> RemoteShards:
    """An index that changes: that of a folder, whose writer it becomes, or else an empty one."""
    shards = RemoteShards(client, deadline)
    try:
        fit.reserve(shards, deadline)
        url = folder.url if folder else ""
        shards.define(sharding.plan_log(shards.id, header, device, replicas, url), deadline)
        shards.open_log(header, deadline).head(None, deadline)
    except BaseException:
        shards.abandon()
        raise
    return shards


def save(
    shards: RemoteShards, rows: RemoteRows, folder: Folder, header: Header, deadline: Deadline
) -> None:
    saved = draft.save(folder, header, partial(write, rows, deadline))
    if rows.spec.origin == folder.url:
        excerpts = sharding.excerpts(saved, rows.spec)
        shards.call_catalog("saved", rows.spec.id, excerpts, deadline=Deadline(None))


def write(rows: RemoteRows, deadline: Deadline, to: Draft) -> list[SavedShard]:
    async def one(shard: int, call: Callable[..., Awaitable[Any]]) -> list[SavedShard]:
        reply: list[SavedShard] | OSError = await call("save", rows.spec, shard, to)
        if isinstance(reply, OSError):
            raise reply
        return reply

    work = [(shard, one) for shard in range(rows.spec.n_shards)]
    return [saved for some in rows.for_each("save", work, deadline, _IN_FLIGHT) for saved in some]


def convert(client: Client, contents: Contents, folder: Folder, deadline: Deadline) -> None:
    """Save `contents` by Dask tasks, without loading it, so it need not fit on the cluster."""
    shards = RemoteShards(client, deadline)

    def fill(to: Draft) -> list[SavedShard]:
        spec = sharding.plan_contents(shards.id, contents, "cpu", 1, fit.reserve(shards, deadline))
        tasks = []
        for shard, excerpt in enumerate(sharding.excerpts(contents, spec)):
            job = partial(_copy, excerpt, to, spec.span(shard)[0])
            tasks.append(dask.delayed(job, name=f"mgknn-build-{shards.id}", pure=False)())
        return [saved for some in shards.compute(tasks, deadline) for saved in some]

    try:
        draft.save(folder, contents.header, fill)
    finally:
        shards.abandon()


def _copy(excerpt: Excerpt, to: Draft, start: int) -> list[SavedShard]:
    return to.write(excerpt.blocks(Monitor()), start, Monitor())
