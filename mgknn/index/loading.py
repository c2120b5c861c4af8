"""Opening a saved index or estimator."""

from __future__ import annotations

import os
from typing import Any

from mgknn.cluster.client import connect, files
from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.index import models
from mgknn.index.base import checked_count
from mgknn.index.index import Index
from mgknn.index.local import LocalShards
from mgknn.index.models import PLACE
from mgknn.index.shards import Shards
from mgknn.search import devices
from mgknn.storage import manifest
from mgknn.storage.folder import Folder, absolute


@filled
def load(
    path: str | os.PathLike[str],
    *,
    client: Any = None,
    device: str = "auto",
    replicas: int = 2,
    timeout: float | None = None,
) -> Any:
    """Open what ``save`` or ``mgknn build`` wrote, on any number of workers or in this process.

    Parameters
    ----------
    path : path or fsspec URL
        On a cluster the workers read it, so they must see it under this path. They read a shard
        again if its every copy is lost.
    client : distributed.Client or scheduler address, optional
        The cluster whose workers hold and search the rows. By default, this process does.
    {device, replicas and timeout}

    Returns
    -------
    Index or fitted estimator
        The kind that was saved.

    Raises
    ------
    FileNotFoundError
        If no saved index is at `path`.
    OSError
        If the folder cannot be read.
    ValueError
        If a file is damaged, or needs a newer mgknn.
    {cluster error}

    See Also
    --------
    Index.save : Write such a folder.
    attach : Use an index that a cluster already holds.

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
