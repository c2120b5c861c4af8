"""One interface to exact search, whether the rows are here or on workers."""

from __future__ import annotations

import os
from typing import Any, Self

from mgknn.docstrings import filled
from mgknn.index.building import BuildingMixin
from mgknn.index.pickling import PicklingMixin
from mgknn.index.querying import QueryingMixin
from mgknn.index.saving import SavingMixin
from mgknn.index.writing import WritingMixin
from mgknn.search.metrics import Metric


@filled
class Index(BuildingMixin, QueryingMixin, WritingMixin, SavingMixin, PicklingMixin):
    """Rows prepared for exact nearest-neighbour search, in this process or on a cluster.

    Make one with `Index.build` or `Index.create`, or get one from `mgknn.load` or `mgknn.attach`.
    It is the engine of the estimators. Unlike them it also searches by inner product, has ids and
    attributes to filter by, and takes writes while it is searched.

    See Also
    --------
    NearestNeighbors : The same searches, as a scikit-learn estimator.
    load : Open an index that `save` wrote.
    attach : Use an index that `publish` left on a cluster.

    Notes
    -----
    {exactness}

    `close`, or leaving a ``with`` block, frees the rows. A pickle holds them, and loads with no
    cluster.

    Examples
    --------
    >>> import mgknn
    >>> with mgknn.Index.build([[0, 0], [3, 4], [6, 8]]) as index:
    ...     index.search([[6, 8]], k=2)
    (array([[0., 5.]]), array([[2, 1]]))
    """

    def __init__(self) -> None:
        raise TypeError("Make an Index with Index.build(X).")

    @classmethod
    @filled
    def build(
        cls,
        X: Any,
        metric: str = "minkowski",
        *,
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        packed: bool = False,
        ids: Any = None,
        attributes: Any = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> Self:
        """Index the rows of `X`.

        Parameters
        ----------
        {rows}
        metric : str, default="minkowski"
            {metric names}
            Or ``"inner_product"``, which is as fast, and finds the largest products.
        {p}
        {metric_params}
        packed : bool, default=False
            Whether the rows are bytes of eight columns each, as from ``numpy.packbits``, under
            ``"hamming"`` or a metric of sets such as ``"jaccard"``. Queries and later rows are
            then bytes too. A boolean array is kept packed under those metrics without this.
        {ids and attributes}
        {client}
        {device, replicas and timeout}

        Returns
        -------
        Index
            Ready to search and to write to. It has no folder, so it ends with this process or with
            the cluster's scheduler, unless it is saved.

        Raises
        ------
        {fit errors}

        See Also
        --------
        create : Make an empty index, whose writes can be kept in a folder.
        load : Open a saved index, such as one from ``mgknn build``.

        Examples
        --------
        >>> import mgknn
        >>> mgknn.Index.build([[1, 0], [0, 1], [1, 1]], "cosine")
        <mgknn.Index: 3 x 2, cosine>

        On a cluster, the partitions of a Dask collection go straight to the workers.

        >>> import dask.array as da
        >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
        >>> mgknn.Index.build(da.ones((1000, 8), chunks=(250, 8)), client=client)
        <mgknn.Index: 1000 x 8, euclidean>
        """
        place, columns = (client, device, replicas, timeout), {"ids": ids, "attributes": attributes}
        chosen = Metric.resolve(metric, p, metric_params)
        chosen = chosen.of_packed_rows() if packed else chosen
        return cls._build(X, None, None, chosen, *place, refusal=None, **columns)

    @classmethod
    @filled
    def create(
        cls,
        width: int,
        metric: str = "minkowski",
        *,
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        dtype: Any = "float32",
        sparse: bool = False,
        packed: bool = False,
        path: str | os.PathLike[str] | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> Self:
        """Make an empty index, to be filled by `upsert`.

        Parameters
        ----------
        width : int
            The number of values in a row.
        metric : str, default="minkowski"
            As for `build`.
        {p}
        {metric_params}
        dtype : str or NumPy dtype, default="float32"
            The type that rows are kept in: a float, or an integer of up to 32 bits. Under
            ``"hamming"`` it may have 64. Under that or a metric of sets, ``bool`` keeps bits.
        sparse : bool, default=False
            Whether only the values that are not zero are kept, as for a sparse `X` in `build`.
        packed : bool, default=False
            Whether the rows are `width` bytes of packed bits, as for `build`. `dtype` is not used.
        path : path or fsspec URL, optional
            A new or empty folder, in which each write is committed before it returns. On a cluster
            the workers must see it under this path. Without one, the index ends with this process
            or with the cluster's scheduler.
        client : distributed.Client or scheduler address, optional
            The cluster whose workers hold and search the rows. By default, this process does.
        {device, replicas and timeout}

        Returns
        -------
        Index
            With no rows. Its first write decides whether it has ids, and of which kind. It has no
            column names, so it takes a frame's columns by position.

        Raises
        ------
        ValueError
            If a parameter is invalid.
        FileExistsError
            If `path` holds other files or an index, which ``mgknn.load`` can open for writing.
        OSError
            If the folder cannot be written.
        {cluster error}

        See Also
        --------
        build : Make an index of rows that are at hand.

        Examples
        --------
        >>> import mgknn, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with mgknn.Index.create(2, "cosine", path=folder) as index:
        ...         _ = index.upsert([[1, 0], [0, 1]], ids=["a", "b"])
        ...     mgknn.load(folder)
        <mgknn.Index: 2 x 2, cosine>
        """
        chosen = Metric.resolve(metric, p, metric_params)
        return cls._create(
            width,
            chosen.of_packed_rows() if packed else chosen,
            dtype,
            sparse,
            path,
            client,
            device,
            replicas,
            timeout,
        )

    def status(self) -> dict[str, Any]:
        """Say where the rows are and how they are doing.

        Returns
        -------
        dict
            ``rows``, ``width``, ``metric``
                What is indexed.
            ``version``, ``deleted``, ``written``, ``folder``
                Its `version`, the deleted rows that it still stores, the time of the last write in
                seconds since 1970, and the folder that writes are committed to. The last two may
                be None.
            ``state``
                ``"ok"``; ``"degraded"`` while a shard lacks a copy or is not loaded;
                ``"unavailable"`` while one has no copy within reach.
            ``shards``
                For each: its ``rows`` as positions (start, stop), the workers that hold durable
                ``copies``, those that are ``serving`` it, and those for which it is ``cached``.
            ``groups``
                Lists of workers. Each has the whole index, and answers a batch by itself.
            ``workers``
                By address, or ``"this process"``: its ``device``, its ``state``, how many queries
                it has ``answered`` by each path, and the ``cached_bytes`` on its device.
            ``events``
                The latest retries, evictions, repairs and changes to the cached copies: ``time``,
                ``action`` and ``message``.

        Raises
        ------
        ValueError
            If the index is closed.
        ClusterError
            If the scheduler cannot be reached.

        Examples
        --------
        >>> import mgknn
        >>> status = mgknn.Index.build([[0], [1], [5]]).status()
        >>> status["state"], status["rows"], list(status["workers"])
        ('ok', 3, ['this process'])
        """
        found, now = self._open().status(self._first), self._summary
        facts = {"rows": now.n_rows, "width": self._width, "metric": self._metric.name}
        changes = {"version": now.number, "deleted": now.n_deleted, "written": now.written}
        return {**facts, **changes, "folder": self._shards.folder, **found}

    def close(self) -> None:
        """Free the index's memory and scratch files. Its folder, if it has one, stays.

        Searches raise from then on, and so do lazy results that have yet to be computed. Closing
        twice does no harm. Garbage collection frees an index too, but in this process it leaves the
        GPU memory in CuPy's pool.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1]])
        >>> index.close()
        >>> index
        <mgknn.Index: 2 x 1, euclidean, closed>
        """
        if not self._closed:
            self._closed = True
            self._shards.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        shape = f"{self._described.n_rows} x {self._width}"
        return f"<mgknn.Index: {shape}, {self._metric.name}{', closed' if self._closed else ''}>"
