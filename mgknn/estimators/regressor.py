"""Regression by the neighbours' mean."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from mgknn.arrays import to_host
from mgknn.estimators import radius_voting, voting
from mgknn.estimators.searching import RadiusSearch
from mgknn.estimators.supervised import NearestSupervised, SupervisedBase
from mgknn.estimators.voting import Weights
from mgknn.index.outputs import Output
from mgknn.inputs.lazy import is_lazy
from mgknn.inputs.targets import Values


class _Regressor(RegressorMixin, SupervisedBase):
    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of `X` with their targets: one a row, or one a row and output."""
        return self._fit(X, y, Values)

    def predict(self, X: Any) -> Any:
        """The weighted mean of each query's neighbours' targets, in the kind of `X`."""
        return self._predict(self._named(X))

    def _output(self) -> Output:
        values = self.index_._described.targets
        assert isinstance(values, Values)
        uniform = self.weights in ("uniform", None)
        return Output(values.shape, values.dtype if uniform else np.dtype(np.float64))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return self._score(r2_score, X, y, sample_weight)


class KNeighborsRegressor(_Regressor, NearestSupervised):
    """Exact k-nearest-neighbour regressor, as ``sklearn.neighbors.KNeighborsRegressor``.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"} or callable, default="uniform"
        A callable maps an array of distances to an array of weights.
    {shared parameters}

    Examples
    --------
    >>> import mgknn
    >>> mgknn.KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])
    """

    def _predict(self, X: Any) -> Any:
        output = self._output()
        finish = partial(voting.means, self.weights, output.dtype)
        return self._search(X, self._k(X), finish, [output])[0]


class RadiusNeighborsRegressor(_Regressor, RadiusSearch):
    """Regressor by the mean within a radius, as ``sklearn.neighbors.RadiusNeighborsRegressor``.

    A query with no neighbours gets NaN.

    Parameters
    ----------
    radius : float, default=1.0
    weights : {"uniform", "distance"} or callable, default="uniform"
        A callable maps an object array, with one array of distances a query, to their weights.
    {shared parameters}

    Examples
    --------
    >>> import mgknn
    >>> mgknn.RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1]).predict([[1.5]])
    array([0.5])
    """

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _predict(self, X: Any) -> Any:
        output = self._output()
        finish = partial(radius_voting.means, self.weights, output.dtype)
        means = self._search(X, self._radius(), finish, [output])[0]
        if not is_lazy(means) and np.isnan(to_host(means)).any():
            warnings.warn(
                "One or more samples have no neighbors within specified radius; predicting NaN.",
                stacklevel=3,
            )
        return means
