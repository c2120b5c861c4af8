"""What lets an index outlast its process, and shows it in a notebook."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from typing import Any, Self

from mgknn.cluster.client import files
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.protocol.messages import check_name
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError
from mgknn.index import display
from mgknn.index.shards import Shards
from mgknn.inputs.dataset import Description
from mgknn.search.metrics import Metric
from mgknn.storage import contents, draft
from mgknn.storage.contents import Header
from mgknn.storage.folder import Folder, absolute
from mgknn.storage.shardfiles import SavedShard


class SavingMixin:
    """A part of `Index`."""

    _shards: Shards
    _described: Description
    _metric: Metric
    _timeout: float | None
    _device: str
    _lazy: bool
    _on_gpu: bool
    _open: Callable[..., Shards]
    status: Callable[..., dict[str, Any]]
    _columns: list[Any] | None = None

    @cached_property
    def _memo(self) -> dict[str, Any]:
        """What has been worked out from all the rows, so that they need not be read again."""
        return {}

    @classmethod
    def _around(cls, shards: Shards, header: Header, device: str, timeout: float | None) -> Self:
        self = cls.__new__(cls)
        self._shards, self._described, self._metric = shards, header.described, header.metric
        self._lazy, self._columns = header.lazy, [*(header.feature_names or ())] or None
        self._device, self._timeout, self._on_gpu = device, timeout, False
        return self

    def _header(self) -> Header:
        given = (name for name in self._columns or () if isinstance(name, str | Integral))
        names = tuple(str(name) if isinstance(name, str) else int(name) for name in given)
        # A column of embeddings does not name their features.
        named = len(names) == self._described.width
        return Header(self._metric, self._described, self._lazy, names if named else None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the index to a folder, which `mgknn.load` opens on any cluster or none.

        Parameters
        ----------
        path : path or fsspec URL
            A new or empty folder, or a saved index, which stays whole until this one is.
            On a cluster the workers write, so they must all see the folder under this path.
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

    def publish(self, name: str) -> None:
        """Keep the index on its cluster under `name`, for any client to `mgknn.attach`.

        It then outlives this handle and this client, until `mgknn.unpublish`. It takes the place
        of whatever had the name, in one step; calls under way finish on the old index.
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
