"""One interface to exact search, whether the rows are here or on workers."""

from __future__ import annotations

from typing import Any, Self

from mgknn.index.building import BuildingMixin
from mgknn.index.pickling import PicklingMixin
from mgknn.index.saving import SavingMixin
from mgknn.index.searching import SearchingMixin
from mgknn.search.metrics import Metric


class Index(BuildingMixin, SearchingMixin, SavingMixin, PicklingMixin):
    """Rows prepared for exact nearest-neighbour search. Make one with `Index.build`.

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
        """Index the rows of `X`. The index keeps its own copy of them.

        Parameters
        ----------
        X : array, frame or Dask collection of shape (n_rows, width)
        metric : str
            ``euclidean``, ``sqeuclidean``, ``cosine``, ``inner_product``, ``manhattan``,
            ``chebyshev``, ``minkowski``, ``correlation``, ``hamming``, ``canberra``,
            ``braycurtis``, ``haversine``, or one of scikit-learn's aliases for these.
        p : float
            The power of ``metric="minkowski"``. No other metric reads it.
        client : distributed.Client or scheduler address, optional
            Where to run. By default, on the current client if `X` is a Dask collection and there
            is one, else in this process.
        device : {"auto", "gpu", "cpu"}
            Decided on each worker. ``"gpu"`` is an error where there is none.
        replicas : int
            Copies of each shard, at most one a worker.
        timeout : float, optional
            Seconds that this call, and each search, may take. Stalls are caught regardless.
        """
        return cls._build(
            X, None, None, Metric.resolve(metric, p), client, device, replicas, timeout
        )

    def search(self, X: Any, k: int = 10, *, return_ids: bool = False) -> tuple[Any, ...]:
        """Find each query's `k` nearest rows, ordered by (distance, position).

        Parameters
        ----------
        X : array, frame or Dask collection of shape (n_queries, width), or None
            With None, each indexed row is a query and is left out of its own neighbours.
        k : int
        return_ids : bool
            For an index from ``mgknn build --id-column``.

        Returns
        -------
        distances : float64 array of shape (n_queries, k)
            For ``inner_product``, the products, largest first.
        positions : int64 array of shape (n_queries, k)
        ids : array of integers or strings, of shape (n_queries, k), if `return_ids`
            All are of the kind of `X`, though strings stay on the host. Dask arrays are lazy, and
            partitioned like `X`.
        """
        ids = self._ids() if return_ids else None
        return self._neighbors(X, self._checked_k(k, "k", X), self._timeout, "Index", ids)

    def radius_search(self, X: Any, radius: Any, *, return_ids: bool = False) -> tuple[Any, ...]:
        """Find the rows within `radius` of each query, ordered by (distance, position).

        A result beyond the setting ``mgknn.result-size``, or the free memory, is a ValueError.

        Parameters
        ----------
        X : array, frame or Dask collection of shape (n_queries, width), or None
            With None, each indexed row is a query and is left out of its own neighbours.
        radius : float, or one float a query
            Rows at exactly this distance count. For ``inner_product``, the least product.
        return_ids : bool
            As for `search`.

        Returns
        -------
        distances, positions, and perhaps ids : object arrays of shape (n_queries,)
            Each entry is an array, on the GPU if `X` is. For a Dask `X` they are lazy, and
            partitioned like it.

        Examples
        --------
        >>> import mgknn
        >>> mgknn.Index.build([[0], [1], [5]]).radius_search([[0.75], [3]], 1)[1]
        array([array([1, 0]), array([], dtype=int64)], dtype=object)
        """
        ids = self._ids() if return_ids else None
        return self._within(X, self._checked_radius(radius), self._timeout, "Index", ids)

    def status(self) -> dict[str, Any]:
        """Where the rows are and how they are doing; docs/api.md lists the entries."""
        described = self._described
        facts = {"rows": described.n_rows, "width": described.width, "metric": self._metric.name}
        return {**facts, **self._open().status()}

    def close(self) -> None:
        """Free the index's memory and files. Its lazy results raise from then on."""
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
