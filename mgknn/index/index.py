"""One interface to exact search, whether the rows are here or on workers."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, Self

import numpy as np

from mgknn.arrays import FEW_VALUES, Array, on_gpu
from mgknn.cluster.client import connect, fit
from mgknn.cluster.client.handle import BorrowedShards, RemoteShards
from mgknn.deadline import Deadline
from mgknn.errors import CLOSED
from mgknn.index import lazy, self_join
from mgknn.index.local import LocalShards, compute_here
from mgknn.index.outputs import Output, Ragged
from mgknn.index.radius import Radius
from mgknn.index.request import ITSELF, Request
from mgknn.index.saving import SavingMixin
from mgknn.index.shards import Shards
from mgknn.inputs import dataset, partitions, tables
from mgknn.inputs.dataset import TARGET, Description
from mgknn.inputs.lazy import header, is_lazy, lazy_matrix, needs_cluster, warn_of_separate_shuffles
from mgknn.inputs.matrices import as_matrix, check_has_rows
from mgknn.inputs.targets import TargetKind
from mgknn.inputs.tensors import in_gpu_memory
from mgknn.progress import Progress
from mgknn.search import devices, driver
from mgknn.search.hits import Hits
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors
from mgknn.storage.ids import Ids


def checked_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} does not take {type(value)} value, enter integer value")
    if int(value) < 1:
        raise ValueError(f"Expected {name} > 0. Got {value}")
    return int(value)


class Index(SavingMixin):
    """Rows prepared for exact nearest-neighbour search. Make one with `Index.build`.

    Examples
    --------
    >>> import mgknn
    >>> with mgknn.Index.build([[0, 0], [3, 4], [6, 8]]) as index:
    ...     index.search([[6, 8]], k=2)
    (array([[0., 5.]]), array([[2, 1]]))
    """

    _shards: Shards
    _described: Description
    _metric: Metric
    _device: str
    _timeout: float | None
    # The fitted input's kind.
    _lazy: bool
    _on_gpu: bool
    _closed = False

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

    @classmethod
    def _build(
        cls,
        X: Any,
        y: Any,
        kind: TargetKind | None,
        metric: Metric,
        client: Any,
        device: str,
        replicas: int,
        timeout: float | None,
    ) -> Self:
        devices.check_choice(device)
        replicas = checked_count(replicas, "replicas")
        self = cls.__new__(cls)
        self._metric, self._device, self._timeout = metric, device, timeout
        self._lazy, self._columns = is_lazy(X), tables.column_names(header(X))
        warn_of_separate_shuffles(X, y)
        X = lazy_matrix(X, alone=not is_lazy(y)) if self._lazy else X
        self._on_gpu = in_gpu_memory(header(X))
        # Where the width is known, spare the workers a fit that they would refuse.
        shape: Any = () if tables.may_hold_embedding(X) else getattr(X, "shape", ())
        if len(shape) == 2 and shape[1] > 0:
            metric.check_width(shape[1])
        with Progress(timeout, "mgknn fit") as deadline:
            client = connect.resolve(client, deadline, use_current=self._lazy)
            if client is not None:
                fitting = fit.Fit(client, metric, device, replicas, deadline)
                self._described, self._shards = fitting.run(X, y, kind)
                return self
            if self._lazy:
                self._described, block = partitions.gather(
                    X, y, kind, partial(compute_here, deadline=deadline)
                )
            else:
                y = _compute_beside([y], [y], deadline)[0] if is_lazy(y) else y
                self._described, block = dataset.in_memory(X, y, kind)
            self._shards = shards = LocalShards(block, metric, device)
            shards.open(deadline, copy=True)
        return self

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

    def _ids(self) -> Ids:
        if not isinstance(ids := self._described.targets, Ids):
            raise ValueError(
                "return_ids is set, but this index has no ids. Make one that has with "
                "mgknn build --id-column."
            )
        return ids

    def _checked_radius(self, radius: object) -> Radius:
        return Radius.resolve(radius, self._metric.name == "inner_product", self._described)

    def _checked_k(self, k: object, name: str, X: Any) -> int:
        count, n_rows = checked_count(k, name), self._described.n_rows
        if count + (X is None) > n_rows:
            raise ValueError(
                f"Expected {name} {'<' if X is None else '<='} n_samples_fit, but {name} = "
                f"{count}, n_samples_fit = {n_rows}: there are not that many rows to find."
            )
        return count

    def _neighbors(
        self, X: Any, k: int, timeout: float | None, asker: str, ids: Ids | None = None
    ) -> tuple[Any, ...]:
        finish = partial(result_columns, self._metric.name == "inner_product", ids)
        types = np.float64, np.int64, *([ids.decoded_type] if ids else [])
        return tuple(self._search(X, k, finish, [Output((k,), t) for t in types], timeout, asker))

    def _within(
        self, X: Any, radius: Radius, timeout: float | None, asker: str, ids: Ids | None = None
    ) -> tuple[Any, ...]:
        finish = partial(_ragged, self._metric.name == "inner_product", ids)
        return tuple(
            self._search(X, radius, finish, [Ragged()] * (3 if ids else 2), timeout, asker)
        )

    def _search(
        self,
        X: Any,
        reach: int | Radius,
        finish: Callable[[Any], Sequence[Any]],
        outputs: Sequence[Output],
        timeout: float | None,
        asker: str,
    ) -> Sequence[Any]:
        """``finish(neighbours)`` for the queries, in their kind."""
        rows = self._open().rows
        # The screens pass only finite queries, so a few on the GPU are spared a wait for a check.
        few = on_gpu(X) and X.size <= FEW_VALUES and isinstance(reach, int)
        late = few and isinstance(rows, LocalShards) and rows.on_gpu
        request = Request(reach, finish, outputs, self._described.width, timeout, asker, late)
        if X is None or X is ITSELF:
            return self._search_itself(request, leave_out=X is None)
        if self._columns is not None:
            tables.check_names(self._columns, tables.column_names(header(X)), self._described.width)
        if is_lazy(X):
            X = lazy_matrix(X)
            if not np.isnan(X.shape[1]):
                request.check_width(X.shape[1])
            request.check_count(np.nan)
            return lazy.answer(request, rows, X)
        X = as_matrix(X, finite=not late)
        check_has_rows(X.shape, "X")
        request.check_count(len(X))
        with Progress(timeout, "mgknn search") as progress:
            return request.answer(rows, X, progress)

    def _search_itself(self, request: Request, leave_out: bool) -> Sequence[Any]:
        shards, described = self._open(), self._described
        # A pickle may have moved to a machine with no GPU.
        to_gpu = self._on_gpu and driver.gpu_count()
        model = importlib.import_module("cupy" if to_gpu else "numpy").empty((0, 0))
        request.check_count(described.n_rows)
        if self._lazy:
            return lazy.answer_self_join(request, shards.rows, described.sizes, leave_out, model)
        with Progress(request.timeout, "mgknn search") as progress:
            if isinstance(shards, LocalShards):
                parts = request.self_join_parts(
                    shards, 0, described.n_rows, leave_out, model, progress
                )
            else:
                parts = self_join.search(request, shards, described, leave_out, progress)
        return request.assemble(parts, model)

    def _compute(self, parts: list[Any], sources: list[Any], deadline: Deadline) -> list[Any]:
        """Delayed parts of the user's collections, or of results from them."""
        if isinstance(shards := self._open(), LocalShards):
            return _compute_beside(parts, sources, deadline)
        return shards.compute(parts, deadline)

    def _open(self) -> Shards:
        if self._closed:
            raise ValueError(CLOSED)
        return self._shards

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

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the rows, and loads with no cluster; unless Dask makes it on its event
        loop, which could not fetch them meanwhile."""
        shards = self._shards
        if isinstance(shards, RemoteShards | BorrowedShards) and shards.would_block():
            shards = shards.lend()
        elif not isinstance(shards, LocalShards):
            rows, deadline = self._described.n_rows, Deadline(self._timeout)
            block = None if self._closed else shards.rows.read(0, rows, deadline)
            shards = LocalShards(block, self._metric, self._device)
        return {**self.__dict__, "_shards": shards}

    def __repr__(self) -> str:
        shape = f"{self._described.n_rows} x {self._described.width}"
        return f"<mgknn.Index: {shape}, {self._metric.name}{', closed' if self._closed else ''}>"


def _compute_beside(parts: list[Any], sources: list[Any], deadline: Deadline) -> list[Any]:
    """For an index in this process: here too, unless the sources are tied to the current client."""
    client = connect.resolve(None, use_current=any(map(needs_cluster, sources)))
    return fit.compute(client, parts, deadline) if client else compute_here(parts, deadline)


def result_columns(negated: bool, ids: Ids | None, found: Neighbors | Hits) -> list[Array]:
    """Distances, positions and perhaps ids."""
    named = [ids.decode(found.payload[TARGET])] if ids else []
    return [-found.keys if negated else found.keys, found.positions, *named]


def _ragged(negated: bool, ids: Ids | None, hits: Hits) -> list[tuple[Array, Array]]:
    return [(column, hits.counts) for column in result_columns(negated, ids, hits)]
