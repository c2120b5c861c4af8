"""What lets an index outlast its process, and shows it in a notebook."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from mgknn.cluster.client import files
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.protocol.catalog_keys import check_name
from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.errors import ClusterError
from mgknn.index import display
from mgknn.index.base import IndexBase
from mgknn.storage import contents, draft
from mgknn.storage.contents import Header
from mgknn.storage.folder import Folder, absolute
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
        The folder holds arrays and a manifest with their checksums, and no pickle.

        Examples
        --------
        >>> import mgknn, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     mgknn.Index.build([[0], [1], [5]]).save(folder)
        ...     mgknn.load(folder)
        <mgknn.Index: 3 x 1, euclidean>
        """
        self._save(path, self._header(), Deadline(self._timeout))

    def _save(self, path: object, header: Header, deadline: Deadline) -> None:
        shards, folder = self._open(), Folder(absolute(path))
        if isinstance(shards, RemoteShards):
            files.save(shards, folder, header, deadline)
            return

        def fill(to: draft.Draft) -> list[SavedShard]:
            size = max(1, contents.STEP_BYTES // header.row_bytes)
            starts = range(0, header.described.n_rows, size)
            spans = ((start, min(start + size, starts.stop)) for start in starts)
            return to.write((shards.rows.read(*span, deadline) for span in spans), 0, deadline)

        draft.save(folder, header, fill)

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
        shards.call_catalog("publish", name, shards.id, header, deadline=deadline)

    def _repr_html_(self) -> str:
        try:
            return display.table(self.status())
        except (ValueError, ClusterError) as error:
            return display.notice(f"{self!r}: {error}")
