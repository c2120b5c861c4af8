"""Opening a saved index or estimator."""

from __future__ import annotations

import os
from dataclasses import replace
from itertools import count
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
from mgknn.storage.contents import Contents
from mgknn.storage.folder import Folder, absolute
from mgknn.storage.log import FolderLog
from mgknn.storage.versions import new_name

#: How often a folder is read whose files keep being replaced.
_TRIES = 8


@filled
def load(
    path: str | os.PathLike[str],
    *,
    writable: bool = False,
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
    writable : bool, default=False
        Whether the index takes writes, each of which is committed to the folder. A folder has one
        writer, so any earlier one gets an error from then on. Otherwise this reads the newest
        version, even while a writer changes it, and never changes the folder.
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
        If a file is damaged, or needs a newer mgknn; for writing, if the folder holds an estimator
        or repeated ids.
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
    deadline, folder = Deadline(timeout), Folder(absolute(path))
    devices.check_choice(device)
    replicas = checked_count(replicas, "replicas")
    if writable:
        return _for_writing(folder, client, device, replicas, timeout, deadline)
    contents = manifest.read(folder)
    for tries in count(1):
        if (header := contents.header).model:
            models.check_known(header.model, folder.show(manifest.NAME))
        try:
            index = opened(contents, client, device, replicas, timeout, deadline)
            break
        except ValueError:
            # A writer, or a save, may have replaced files meanwhile.
            if (newest := manifest.read(folder)).parts == contents.parts or tries == _TRIES:
                raise
            contents = newest
    place = dict(zip(PLACE, (client, device, replicas, timeout), strict=True))
    return models.revive(header, index, place) if header.model else index


def opened(
    contents: Contents,
    client: Any,
    device: str,
    replicas: int,
    timeout: float | None = None,
    deadline: Deadline | None = None,
) -> Index:
    """Rows in files, as an index that takes no writes."""
    header, deadline, n_rows = (
        contents.header,
        deadline or Deadline(timeout),
        contents.header.described.n_rows,
    )
    shards: Shards
    if (cluster := connect.resolve(client, deadline)) is not None:
        shards = files.load(cluster, contents, device, replicas, deadline)
    elif n_rows:
        shards = LocalShards(contents.read(0, n_rows, deadline), header.metric, device)
        shards.rows.open(deadline)
    else:
        shards = LocalShards(None, header.metric, device)
    return Index._around(shards, header, device, timeout)


def _for_writing(
    folder: Folder,
    client: Any,
    device: str,
    replicas: int,
    timeout: float | None,
    deadline: Deadline,
) -> Index:
    shards: Shards
    if (cluster := connect.resolve(client, deadline)) is not None:
        header = replace(manifest.read(folder).header, refusal=None)
        shards = files.open_log(cluster, header, folder, device, replicas, deadline)
    else:
        devices.select(device)  # It may fail, and should before another writer is ousted.
        log = FolderLog.open(folder, new_name())
        header, shards = replace(log.header, refusal=None), LocalShards.over(log, device, deadline)
    return Index._around(shards, header, device, timeout)
