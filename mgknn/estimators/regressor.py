"""Regression by the neighbours' mean."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from mgknn.arrays import to_host
from mgknn.docstrings import filled
from mgknn.estimators import radius_voting, voting
from mgknn.estimators.searching import RadiusSearch
from mgknn.estimators.supervised import NearestSupervised, SupervisedBase
from mgknn.estimators.voting import Weights
from mgknn.index.outputs import Output
from mgknn.inputs.lazy import is_lazy
from mgknn.inputs.targets import Values


class _Regressor(RegressorMixin, SupervisedBase):
    @filled
    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of `X` with their targets.

        Parameters
        ----------
        {rows or estimator}
        y : array, frame or Dask collection of shape (n_samples,) or (n_samples, n_outputs)
            Finite numbers. They are matched to `X` by position, however either is partitioned.

        Returns
        -------
        {self}

        Raises
        ------
        {fit errors}

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.n_samples_fit_
        4
        """
        return self._fit(X, y, Values)

    @filled
    def predict(self, X: Any) -> Any:
        """Predict each query's target: the weighted mean of its neighbours' targets.

        Parameters
        ----------
        {queries or none}

        Returns
        -------
        means : array of shape (n_queries,) or (n_queries, n_outputs)
            float64, unless `y` was float32 and the weights are uniform. It is
            {result kind}

        Raises
        ------
        {query errors}

        See Also
        --------
        score : How good the predictions are.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.predict([[1.5], [9]])
        array([0.5, 1. ])
        """
        return self._predict(self._named(X))

    def _output(self) -> Output:
        values = self.index_._described.targets
        assert isinstance(values, Values)
        uniform = self.weights in ("uniform", None)
        return Output(values.shape, values.dtype if uniform else np.dtype(np.float64))

    @filled
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the coefficient of determination, R², averaged over the outputs.

        Parameters
        ----------
        {queries or none}
        y : array, frame or Dask collection of shape (n_queries,) or (n_queries, n_outputs)
            The true targets.
        {sample_weight}

        Returns
        -------
        float
            1 for perfect predictions, 0 for ones as good as the mean of `y`, and less for worse.

        Raises
        ------
        {query errors}

        Notes
        -----
        Of Dask collections, only the predictions, `y` and the weights come to this process.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsRegressor(2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.score([[0], [3]], [0, 1])
        1.0
        """
        return self._score(r2_score, X, y, sample_weight)


@filled
class KNeighborsRegressor(_Regressor, NearestSupervised):
    """Regressor by the mean of each query's k nearest fitted rows, which it finds exactly.

    It has the interface of ``sklearn.neighbors.KNeighborsRegressor``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours are averaged.
    {weights}
    {estimator parameters}

    Attributes
    ----------
    {fitted attributes}

    See Also
    --------
    RadiusNeighborsRegressor : The mean of the rows within a radius.
    KNeighborsClassifier : The same neighbours' vote.
    NearestNeighbors : The search alone.

    Notes
    -----
    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> X, y = [[0], [1], [2], [3]], [0, 0, 1, 1]
    >>> mgknn.KNeighborsRegressor(2).fit(X, y).predict([[1.75]])
    array([0.5])
    >>> mgknn.KNeighborsRegressor(2, weights="distance").fit(X, y).predict([[1.75]])
    array([0.75])
    """

    def _predict(self, X: Any) -> Any:
        output = self._output()
        finish = partial(voting.means, self.weights, output.dtype)
        return self._search(X, self._k(X), finish, [output])[0]


@filled
class RadiusNeighborsRegressor(_Regressor, RadiusSearch):
    """Regressor by the mean of the fitted rows within a radius, which it finds exactly.

    It has the interface of ``sklearn.neighbors.RadiusNeighborsRegressor``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    {radius}
    {radius weights}
    {estimator parameters}

    Attributes
    ----------
    {fitted attributes}

    See Also
    --------
    KNeighborsRegressor : The mean of a fixed number of rows.
    RadiusNeighborsClassifier : The same neighbours' vote.
    NearestNeighbors : The search alone.

    Notes
    -----
    A query with no neighbours gets NaN, and a warning unless the result is lazy.

    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> model = mgknn.RadiusNeighborsRegressor(1.0).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> model.predict([[1.5]])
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
        metric: Any = "minkowski",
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
