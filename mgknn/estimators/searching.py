"""The searches that estimators offer: by count and by radius, as arrays and as graphs."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from sklearn import get_config

from mgknn.arrays import Array, to_host
from mgknn.estimators.base import NeighborsBase
from mgknn.index.outputs import Graph
from mgknn.index.radius import Radius
from mgknn.search.hits import Hits
from mgknn.search.neighbors import Neighbors


class NearestSearch(NeighborsBase):
    n_neighbors: int

    def _k(self, X: Any, n_neighbors: int | None = None) -> int:
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        return self._fitted()._checked_k(k, "n_neighbors", X)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest fitted rows, ordered by (distance, position).

        Parameters
        ----------
        X : array, frame or Dask collection of shape (n_queries, n_features), optional
            By default each fitted row is a query, and is left out of its own neighbours.
        n_neighbors : int, optional
            By default, the estimator's.
        return_distance : bool, default=True

        Returns
        -------
        distances : float64 array of shape (n_queries, n_neighbors), if `return_distance`
        positions : int64 array of shape (n_queries, n_neighbors)
            Both are of the kind of `X`, or else of the fitted input. Dask arrays are lazy.
        """
        k = self._k(self._named(X), n_neighbors)
        found = self.index_._neighbors(X, k, self.timeout, type(self).__name__)
        return found if return_distance else found[1]

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """`kneighbors` as a SciPy CSR matrix of shape (n_queries, n_samples_fit_).

        It holds ones, or with ``mode="distance"`` the distances, zeros included. Each row is in
        order of distance. For Dask queries it is a lazy Dask array of such matrices.
        """
        return _graph(self, X, self._k(self._named(X), n_neighbors), mode)


class RadiusSearch(NeighborsBase):
    radius: float

    def _radius(self, radius: Any = None) -> Radius:
        return self._fitted()._checked_radius(self.radius if radius is None else radius)

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the fitted rows within a radius of each query, its boundary included.

        A result beyond the setting ``mgknn.result-size``, or the free memory, is a ValueError.

        Parameters
        ----------
        X : array, frame or Dask collection of shape (n_queries, n_features), optional
            By default each fitted row is a query, and is left out of its own neighbours.
        radius : float, or one float a query, optional
            By default, the estimator's.
        return_distance : bool, default=True
        sort_results : bool, default=False
            Results are ordered by (distance, position) either way.

        Returns
        -------
        distances : object array of shape (n_queries,), if `return_distance`
        positions : object array of shape (n_queries,)
            Each entry is an array, on the GPU if `X` is. For Dask queries both are lazy.
        """
        self._named(X)
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        found = self.index_._within(X, self._radius(radius), self.timeout, type(self).__name__)
        return found if return_distance else found[1]

    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """`radius_neighbors` as a SciPy CSR matrix of shape (n_queries, n_samples_fit_).

        It holds ones, or with ``mode="distance"`` the distances, zeros included. Each row is in
        order of distance. For Dask queries it is a lazy Dask array of such matrices.
        """
        return _graph(self, self._named(X), self._radius(radius), mode)


def _graph(estimator: NeighborsBase, X: Any, reach: int | Radius, mode: str) -> Any:
    if mode not in ("connectivity", "distance"):
        raise ValueError(
            f'Unsupported mode, must be one of "connectivity", or "distance" but got "{mode}" '
            "instead"
        )
    as_array = get_config()["sparse_interface"] == "sparray"
    output = Graph((estimator.n_samples_fit_,), as_array=as_array)
    return estimator._search(X, reach, partial(_edges, mode == "distance"), [output])[0]


def _edges(weighted: bool, found: Neighbors | Hits) -> list[tuple[Array, Array, Array]]:
    columns = to_host(found.positions).ravel()
    values = to_host(found.keys).ravel() if weighted else np.ones(len(columns))
    counts = found.counts if isinstance(found, Hits) else np.full(len(found), found.keys.shape[1])
    return [(values, columns, counts)]
