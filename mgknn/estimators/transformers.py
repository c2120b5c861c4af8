"""Rows to their neighbours' graph, for estimators that take ``metric="precomputed"``."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils._param_validation import StrOptions

from mgknn.docstrings import filled
from mgknn.estimators.base import NeighborsBase
from mgknn.estimators.searching import NearestSearch, RadiusSearch
from mgknn.index import Index
from mgknn.index.request import ITSELF


class _Transformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborsBase):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeighborsBase._parameter_constraints,
        "mode": [StrOptions({"distance", "connectivity"})],
    }

    mode: str

    @filled
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of `X`.

        Parameters
        ----------
        {rows or estimator}
        {unused y}

        Returns
        -------
        {self}

        Raises
        ------
        {fit errors}

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsTransformer(n_neighbors=1)
        >>> model.fit([[0], [3], [1]]).n_samples_fit_
        3
        """
        return self._fit(X)

    def _adopt(self, index: Index) -> None:
        super()._adopt(index)
        self._n_features_out = self.n_samples_fit_

    @filled
    def transform(self, X: Any) -> Any:
        """Turn queries into the graph of their neighbours among the fitted rows.

        Parameters
        ----------
        {queries}

        Returns
        -------
        {graph}

        Raises
        ------
        {query errors}

        See Also
        --------
        fit_transform : The graph of the fitted rows themselves.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsTransformer(n_neighbors=1)
        >>> model.fit([[0], [3], [1]]).transform([[4]]).toarray()
        array([[0., 1., 3.]])
        """
        return self._graph(X)

    @filled
    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """Do ``fit(X).transform(X)``, reading `X` once. Each row is among its own neighbours.

        Parameters
        ----------
        {rows or estimator}
        {unused y}

        Returns
        -------
        {graph}

        Raises
        ------
        {fit errors}

        Notes
        -----
        A graph that cannot fit in the free memory is a ``ValueError`` too.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsTransformer(n_neighbors=1)
        >>> model.fit_transform([[0], [3], [1]]).toarray()
        array([[0., 0., 1.],
               [0., 0., 2.],
               [1., 0., 0.]])
        """
        return self.fit(X)._graph(ITSELF)

    def _graph(self, X: Any) -> Any:
        raise NotImplementedError


@filled
class KNeighborsTransformer(_Transformer, NearestSearch):
    """Transformer from rows to the sparse graph of their exact k nearest fitted rows.

    The graph feeds any estimator that takes ``metric="precomputed"``.

    It has the interface of ``sklearn.neighbors.KNeighborsTransformer``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether an edge holds its distance or 1.
    n_neighbors : int, default=5
        How many neighbours a row gets. In distance mode it gets one more, since a fitted row is
        its own nearest.
    {estimator parameters}

    Attributes
    ----------
    {fitted attributes}

    See Also
    --------
    RadiusNeighborsTransformer : The graph of the rows within a radius.
    kneighbors_graph : A data set's own graph, in one call.

    Notes
    -----
    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> graph = mgknn.KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [3], [1]])
    >>> graph.indices.tolist(), graph.data.tolist()
    ([0, 2, 1, 2, 2, 0], [0.0, 1.0, 0.0, 2.0, 0.0, 1.0])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _graph(self, X: Any) -> Any:
        return self.kneighbors_graph(X, self._k(X) + (self.mode == "distance"), self.mode)


@filled
class RadiusNeighborsTransformer(_Transformer, RadiusSearch):
    """Transformer from rows to the sparse graph of exactly the fitted rows within a radius.

    The graph feeds any estimator that takes ``metric="precomputed"``.

    It has the interface of ``sklearn.neighbors.RadiusNeighborsTransformer``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
        Whether an edge holds its distance or 1.
    {radius}
    {estimator parameters}

    Attributes
    ----------
    {fitted attributes}

    See Also
    --------
    KNeighborsTransformer : The graph of a fixed number of rows.
    radius_neighbors_graph : A data set's own graph, in one call.

    Notes
    -----
    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> from sklearn.cluster import DBSCAN
    >>> graph = mgknn.RadiusNeighborsTransformer(radius=1.5).fit_transform([[0], [1], [9], [10]])
    >>> DBSCAN(1.5, min_samples=2, metric="precomputed").fit_predict(graph).tolist()
    [0, 0, 1, 1]
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _graph(self, X: Any) -> Any:
        return self.radius_neighbors_graph(X, mode=self.mode)
