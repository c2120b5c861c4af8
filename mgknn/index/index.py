"""One interface to exact search, whether the rows are here or on workers."""

from __future__ import annotations

from typing import Any, Self

from mgknn.docstrings import filled
from mgknn.index.building import BuildingMixin
from mgknn.index.pickling import PicklingMixin
from mgknn.index.saving import SavingMixin
from mgknn.index.searching import SearchingMixin
from mgknn.search.metrics import Metric


@filled
class Index(BuildingMixin, SearchingMixin, SavingMixin, PicklingMixin):
    """Rows prepared for exact nearest-neighbour search, in this process or on a cluster.

    Make one with `Index.build`, or get one from `mgknn.load` or `mgknn.attach`. It is the engine
    of the estimators, and unlike them it also searches by inner product and returns ids.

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
        {client}
        {device, replicas and timeout}

        Returns
        -------
        Index
            Ready to search.

        Raises
        ------
        {fit errors}

        See Also
        --------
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
        return cls._build(
            X, None, None, Metric.resolve(metric, p), client, device, replicas, timeout
        )

    @filled
    def search(self, X: Any, k: int = 10, *, return_ids: bool = False) -> tuple[Any, ...]:
        """Find each query's `k` nearest rows.

        Parameters
        ----------
        {queries or none}
        k : int, default=10
            How many neighbours each query gets.
        return_ids : bool, default=False
            Whether to return the rows' ids too. An index from ``mgknn build --id-column`` has them.

        Returns
        -------
        {nearest}
        ids : array of integers or strings, of shape (n_queries, k)
            Only with `return_ids`. Strings stay on the host.

        Raises
        ------
        {query errors}

        See Also
        --------
        radius_search : Find the rows within a distance.

        Notes
        -----
        For ``inner_product``, `distances` holds the products, largest first.

        Examples
        --------
        >>> import mgknn
        >>> index = mgknn.Index.build([[0], [1], [5]])
        >>> distances, positions = index.search([[4]], k=2)
        >>> distances, positions
        (array([[1., 3.]]), array([[2, 1]]))

        Each row's nearest other row:

        >>> index.search(None, k=1)[1].ravel()
        array([1, 0, 1])

        Dask queries give a lazy result, which may be larger than memory.

        >>> import dask.array as da
        >>> distances, positions = index.search(da.full((1000, 1), 4, chunks=500), k=2)
        >>> positions.chunks
        ((500, 500), (2,))
        """
        ids = self._ids() if return_ids else None
        return self._neighbors(X, self._checked_k(k, "k", X), self._timeout, "Index", ids)

    @filled
    def radius_search(self, X: Any, radius: Any, *, return_ids: bool = False) -> tuple[Any, ...]:
        """Find the rows within `radius` of each query.

        Parameters
        ----------
        {queries or none}
        radius : float, or array of shape (n_queries,)
            Rows at exactly this distance count. For ``inner_product``, the least product. Dask
            queries take only one number.
        return_ids : bool, default=False
            Whether to return the rows' ids too. An index from ``mgknn build --id-column`` has them.

        Returns
        -------
        {within}
        ids : object array of shape (n_queries,)
            Only with `return_ids`.

        Raises
        ------
        {radius errors}

        See Also
        --------
        search : Find a fixed number of rows.

        Examples
        --------
        >>> import mgknn
        >>> mgknn.Index.build([[0], [1], [5]]).radius_search([[0.75], [3]], 1)[1]
        array([array([1, 0]), array([], dtype=int64)], dtype=object)
        """
        ids = self._ids() if return_ids else None
        return self._within(X, self._checked_radius(radius), self._timeout, "Index", ids)

    def status(self) -> dict[str, Any]:
        """Say where the rows are and how they are doing.

        Returns
        -------
        dict
            ``rows``, ``width``, ``metric``
                What was indexed.
            ``state``
                ``"ok"``; ``"degraded"`` while a shard lacks a copy or is not loaded;
                ``"unavailable"`` while one has no copy within reach.
            ``shards``
                For each: its ``rows`` as (start, stop), the workers that hold durable ``copies``,
                those that are ``serving`` it, and those of them for which it is only ``cached``.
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
        described = self._described
        facts = {"rows": described.n_rows, "width": described.width, "metric": self._metric.name}
        return {**facts, **self._open().status()}

    def close(self) -> None:
        """Free the index's memory and files.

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
        shape = f"{self._described.n_rows} x {self._described.width}"
        return f"<mgknn.Index: {shape}, {self._metric.name}{', closed' if self._closed else ''}>"
