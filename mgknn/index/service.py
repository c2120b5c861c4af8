"""Indexes that outlast a process: loading saved ones, and using published ones."""

from __future__ import annotations

import os
from typing import Any

from distributed import Client

from mgknn.cluster.client import connect, files
from mgknn.cluster.client.handle import call_catalog
from mgknn.cluster.client.subscription import Subscription
from mgknn.cluster.protocol.messages import check_name
from mgknn.deadline import Deadline
from mgknn.index import attached, models
from mgknn.index.index import Index, checked_count
from mgknn.index.local import LocalShards
from mgknn.index.models import PLACE
from mgknn.index.shards import Shards
from mgknn.search import devices
from mgknn.storage import manifest
from mgknn.storage.folder import Folder, absolute


def load(
    path: str | os.PathLike[str],
    *,
    client: Any = None,
    device: str = "auto",
    replicas: int = 2,
    timeout: float | None = None,
) -> Any:
    """Open what ``save`` wrote, on any number of workers or in this process.

    Parameters
    ----------
    path : path or fsspec URL
        On a cluster the workers read it, so they must see it under this path. They read a shard
        again if its every copy is lost.
    client : distributed.Client or scheduler address, optional
        Where to run. By default, in this process.
    device, replicas, timeout
        As for `Index.build`.

    Returns
    -------
    Index or fitted estimator
        The kind that was saved.

    Examples
    --------
    >>> import mgknn, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     mgknn.KNeighborsRegressor(1).fit([[0], [1]], [5, 7]).save(folder)
    ...     mgknn.load(folder).predict([[0.9]])
    array([7.])
    """
    deadline = Deadline(timeout)
    devices.check_choice(device)
    replicas = checked_count(replicas, "replicas")
    contents = manifest.read(folder := Folder(absolute(path)))
    header = contents.header
    if header.model:
        models.check_known(header.model, folder.show(manifest.NAME))
    shards: Shards
    if (cluster := connect.resolve(client, deadline)) is not None:
        shards = files.load(cluster, contents, device, replicas, deadline)
    else:
        block = contents.read(0, header.described.n_rows, deadline)
        shards = LocalShards(block, header.metric, device)
        shards.open(deadline)
    index = Index._around(shards, header, device, timeout)
    place = dict(zip(PLACE, (client, device, replicas, timeout), strict=True))
    return models.revive(header, index, place) if header.model else index


def attach(name: str, *, client: Any = None, timeout: float | None = None) -> Any:
    """A handle on what is published as `name`.

    It follows the name: each call uses whatever has it when the call begins, and nothing else.
    Closing it leaves the index published.

    Parameters
    ----------
    name : str
    client : distributed.Client or scheduler address, optional
        By default, the current client.
    timeout : float, optional
        Seconds that this call, and each later one, may take.

    Returns
    -------
    Index or fitted estimator
        The kind that was published.
    """
    check_name(name)
    client = client if isinstance(client, str) else _cluster(client)
    return attached.follow(Subscription(client, name), client, timeout)


def published(*, client: Any = None) -> list[str]:
    """The names that can be attached, sorted. `client` is as for `attach`."""
    return list(call_catalog(_cluster(client), "published"))


def unpublish(name: str, *, client: Any = None) -> None:
    """Withdraw a name. `client` is as for `attach`.

    The index is freed once the calls under way have ended and its publisher's handle has gone.
    """
    check_name(name)
    call_catalog(_cluster(client), "unpublish", name)


def _cluster(client: Any) -> Client:
    if (found := connect.resolve(client, use_current=True)) is None:
        raise ValueError(
            "Published indexes live on a cluster, but there is no current Dask client. Pass "
            "client=, with a Client or a scheduler's address."
        )
    return found
