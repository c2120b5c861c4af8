"""Rows to their neighbours' graph, for estimators that take ``metric="precomputed"``."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils._param_validation import StrOptions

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

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of `X`. `y` is ignored."""
        return self._fit(X)

    def _adopt(self, index: Index) -> None:
        super()._adopt(index)
        self._n_features_out = self.n_samples_fit_

    def transform(self, X: Any) -> Any:
        """A CSR matrix of shape (n_queries, n_samples_fit_), each row in order of distance."""
        return self._graph(X)

    def fit_transform(self, X: Any, y: Any = None) -> Any:
        """``fit(X).transform(X)``, reading `X` once."""
        return self.fit(X)._graph(ITSELF)

    def _graph(self, X: Any) -> Any:
        raise NotImplementedError


class KNeighborsTransformer(_Transformer, NearestSearch):
    """The graph of nearest neighbours, as ``sklearn.neighbors.KNeighborsTransformer``.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
    n_neighbors : int, default=5
        In distance mode a row gets one more, since a fitted row is its own nearest.
    {shared parameters}

    Examples
    --------
    >>> import mgknn
    >>> mgknn.KNeighborsTransformer(n_neighbors=1).fit_transform([[0], [3], [1]]).data
    array([0., 1., 0., 2., 0., 1.])
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        n_neighbors: int = 5,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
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


class RadiusNeighborsTransformer(_Transformer, RadiusSearch):
    """The graph of neighbours within a radius, as scikit-learn's class of this name.

    Parameters
    ----------
    mode : {"distance", "connectivity"}, default="distance"
    radius : float, default=1.0
    {shared parameters}

    Examples
    --------
    >>> import mgknn
    >>> mgknn.RadiusNeighborsTransformer(radius=1.5).fit_transform([[0], [3], [1]]).indices.tolist()
    [0, 2, 1, 2, 0]
    """

    def __init__(
        self,
        *,
        mode: str = "distance",
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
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
