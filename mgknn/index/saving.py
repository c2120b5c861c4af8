"""What lets an index outlast its process, and shows it in a notebook."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import dask
import numpy as np

from mgknn import settings
from mgknn.cluster.client import files
from mgknn.cluster.client.borrowed import BorrowedShards
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.protocol.catalog_keys import check_name
from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.errors import ClusterError
from mgknn.index import display
from mgknn.index.base import IndexBase
from mgknn.index.local import LocalShards
from mgknn.live import lookup, snapshot
from mgknn.live.snapshot import Snapshot
from mgknn.live.writes import Delete
from mgknn.storage import contents, draft
from mgknn.storage.contents import Header
from mgknn.storage.epochs import Ousted
from mgknn.storage.folder import Folder, absolute, within
from mgknn.storage.shardfiles import SavedShard


class SavingMixin(IndexBase):
    status: Callable[..., dict[str, Any]]

    @filled
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to a folder, which `mgknn.load` opens on any cluster or none.

        Parameters
        ----------
        {path}

        Raises
        ------
        ValueError
            If the index is closed.
        {save errors}

        See Also
        --------
        mgknn.load : Open the folder.
        publish : Share the index on its cluster instead.

        Notes
        -----
        The folder holds arrays and a manifest with their checksums, and no pickle. It gets the
        present version, with its ids, attributes and positions. An index whose writes are committed
        to this very folder is there already, and nothing is done.

        Examples
        --------
        >>> import mgknn, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mgknn.Index.build([[0], [1], [5]]).save(folder)
        ...     mgknn.load(folder)
        <mgknn.Index: 3 x 1, euclidean>
        """
        url, own = absolute(path), self._open().folder
        with self._call("mgknn save") as deadline:
            if own and within(url, own) and within(own, url):
                # A commit of nothing shows that the folder is still there, and still its own.
                with suppress(Ousted):
                    self._shards.write(
                        Delete(lookup.at(np.empty(0, np.int64))), self._header(), deadline
                    )
                    return
            fixed = self._copy(_progress=deadline)._read(lambda fixed: fixed, lasting=True)
            fixed._save(url, fixed._header(), deadline)

    def _save(self, path: object, header: Header, deadline: Deadline) -> None:
        shards, folder = self._open(), Folder(absolute(path))
        rows = self._fixed.plain if self._fixed else shards.rows
        if isinstance(rows, RemoteRows):
            assert isinstance(shards, RemoteShards | BorrowedShards)
            files.save(shards.handle(deadline), rows, folder, header, deadline)
            return

        def as_built(to: draft.Draft) -> list[SavedShard]:
            size = max(1, contents.STEP_BYTES // header.row_bytes)
            starts = range(0, header.described.n_rows, size)
            spans = ((start, min(start + size, starts.stop)) for start in starts)
            return to.write((rows.read(*span, deadline) for span in spans), 0, deadline)

        def as_changed(to: draft.Draft) -> list[SavedShard]:
            assert self._fixed is not None
            write, count = partial(_write_between, self._fixed, to), self._summary.n_positions
            if isinstance(shards, LocalShards):
                return write(0, count, deadline)
            step = max(1, settings.size("shard-size") // header.row_bytes)
            task = dask.delayed(write, name="mgknn-save", pure=False)
            parts = [task(start, start + step) for start in range(0, count, step)]
            return [saved for some in shards.compute(parts, deadline) for saved in some]

        draft.save(folder, header, as_changed if rows is None else as_built)

    @filled
    def publish(self, name: str) -> None:
        """Keep the index on its cluster under `name`, for any client to `mgknn.attach`.

        It then outlives this handle and this client, until `mgknn.unpublish`.

        Parameters
        ----------
        {name}

        Raises
        ------
        ValueError
            If it is in this process rather than on a cluster, or the name is invalid.
        {cluster error}

        See Also
        --------
        mgknn.attach : Use it from any client.
        save : Write it to a folder, which outlasts the cluster.

        Examples
        --------
        >>> import mgknn
        >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
        >>> mgknn.Index.build([[0], [1], [5]], client=client).publish("points")
        >>> mgknn.attach("points", client=client)
        <mgknn.Index: 3 x 1, euclidean>
        >>> mgknn.unpublish("points", client=client)
        """
        self._publish(name, self._header(), Deadline(self._timeout))

    def _publish(self, name: str, header: Header, deadline: Deadline) -> None:
        check_name(name)
        if not isinstance(shards := self._open(), RemoteShards):
            raise ValueError(
                "Only an index on a cluster can be published, and this one is in this process. "
                "Fit, build or load it with client=."
            )
        shards.publish(name, header, deadline)

    def _repr_html_(self) -> str:
        try:
            return display.table(self.status())
        except (ValueError, ClusterError) as error:
            return display.notice(f"{self!r}: {error}")


def _write_between(
    source: Snapshot, to: draft.Draft, start: int, stop: int, deadline: Deadline | None = None
) -> list[SavedShard]:
    monitor = deadline or Deadline(None)
    return to.write(snapshot.flattened(source, start, stop, monitor), start, monitor)
