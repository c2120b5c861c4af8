"""Between files and a cluster. The workers read and write; no row passes through the client."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import dask
from distributed import Client

from mgknn.cluster.client import fit
from mgknn.cluster.client.handle import RemoteShards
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


def save(shards: RemoteShards, folder: Folder, header: Header, deadline: Deadline) -> None:
    saved = draft.save(folder, header, partial(_write, shards, deadline))
    if shards.spec.origin == folder.url:
        shards.call_catalog(
            "saved", shards.id, sharding.excerpts(saved, shards.spec), deadline=Deadline(None)
        )


def _write(shards: RemoteShards, deadline: Deadline, to: Draft) -> list[SavedShard]:
    async def one(shard: int, call: Callable[..., Awaitable[Any]]) -> list[SavedShard]:
        reply: list[SavedShard] | OSError = await call("save", shards.spec, shard, to)
        if isinstance(reply, OSError):
            raise reply
        return reply

    work = [(shard, one) for shard in range(shards.spec.n_shards)]
    written = shards.rows.for_each("save", work, deadline, _IN_FLIGHT)
    return [saved for some in written for saved in some]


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
