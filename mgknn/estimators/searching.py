"""The searches that estimators offer: by count and by radius, as arrays and as graphs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from sklearn import get_config

from mgknn.arrays import Array, to_host
from mgknn.docstrings import filled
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

    @filled
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest fitted rows.

        Parameters
        ----------
        {queries or none}
        n_neighbors : int, optional
            How many neighbours, k, each query gets. By default, the estimator's.
        {return_distance}

        Returns
        -------
        {nearest}

        Raises
        ------
        {query errors}

        See Also
        --------
        kneighbors_graph : The same neighbours as a sparse matrix.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.NearestNeighbors().fit([[0], [1], [5]])
        >>> model.kneighbors([[4]], 2)
        (array([[1., 3.]]), array([[2, 1]]))
        >>> model.kneighbors(n_neighbors=1, return_distance=False).ravel()
        array([1, 0, 1])
        """
        k = self._k(self._named(X), n_neighbors)
        found = self.index_._neighbors(X, k, self.timeout, type(self).__name__)
        return found if return_distance else found[1]

    @filled
    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """Find each query's nearest fitted rows, as a sparse matrix.

        Parameters
        ----------
        {queries or none}
        n_neighbors : int, optional
            How many neighbours, k, each query gets. By default, the estimator's.
        {mode}

        Returns
        -------
        {graph}

        Raises
        ------
        {query errors}

        See Also
        --------
        kneighbors : The same neighbours as arrays.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.NearestNeighbors().fit([[0], [1], [5]])
        >>> model.kneighbors_graph([[4]], 2, mode="distance").toarray()
        array([[0., 3., 1.]])
        """
        return _graph(self, X, self._k(self._named(X), n_neighbors), mode)


class RadiusSearch(NeighborsBase):
    radius: float

    def _radius(self, radius: Any = None) -> Radius:
        return self._fitted()._checked_radius(self.radius if radius is None else radius)

    @filled
    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = None,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """Find the fitted rows within a radius of each query, its boundary included.

        Parameters
        ----------
        {queries or none}
        radius : float, or array of shape (n_queries,), optional
            By default, the estimator's. Dask queries take only one number.
        {return_distance}
        sort_results : bool, default=False
            Results are ordered by (distance, position) either way. As in scikit-learn, it needs
            `return_distance`.

        Returns
        -------
        {within}

        Raises
        ------
        {radius errors}

        See Also
        --------
        radius_neighbors_graph : The same neighbours as a sparse matrix.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.NearestNeighbors().fit([[0], [1], [5]])
        >>> distances, positions = model.radius_neighbors([[0.75], [3]], radius=1)
        >>> distances[0], positions[0], positions[1]
        (array([0.25, 0.75]), array([1, 0]), array([], dtype=int64))
        """
        self._named(X)
        if sort_results and not return_distance:
            raise ValueError("return_distance must be True if sort_results is True.")
        found = self.index_._within(X, self._radius(radius), self.timeout, type(self).__name__)
        return found if return_distance else found[1]

    @filled
    def radius_neighbors_graph(
        self,
        X: Any = None,
        radius: Any = None,
        mode: str = "connectivity",
        sort_results: bool = False,
    ) -> Any:
        """Find the fitted rows within a radius of each query, as a sparse matrix.

        Parameters
        ----------
        {queries or none}
        radius : float, or array of shape (n_queries,), optional
            By default, the estimator's. Dask queries take only one number.
        {mode}
        sort_results : bool, default=False
            Results are ordered by (distance, position) either way.

        Returns
        -------
        {graph}

        Raises
        ------
        {radius errors}

        See Also
        --------
        radius_neighbors : The same neighbours as arrays.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.NearestNeighbors().fit([[0], [1], [5]])
        >>> model.radius_neighbors_graph([[0.75], [3]], radius=1).toarray()
        array([[1., 1., 0.],
               [0., 0., 0.]])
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
    shown = estimator.index_._metric.shown if mode == "distance" else None
    return estimator._search(X, reach, partial(_edges, shown), [output])[0]


def _edges(
    shown: Callable[[Array], Array] | None, found: Neighbors | Hits
) -> list[tuple[Array, Array, Array]]:
    columns = to_host(found.positions).ravel()
    values = shown(to_host(found.keys)).ravel() if shown else np.ones(len(columns))
    counts = found.counts if isinstance(found, Hits) else np.full(len(found), found.keys.shape[1])
    return [(values, columns, counts)]
