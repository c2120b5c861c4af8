"""Regression by the neighbours' mean."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted

from mgknn.estimators import voting
from mgknn.estimators.supervised import SupervisedBase
from mgknn.inputs.targets import Values
from mgknn.queries import Output


class KNeighborsRegressor(RegressorMixin, SupervisedBase):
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

    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of `X` with their targets: one a row, or one a row and output."""
        return self._fit(X, y, Values)

    def predict(self, X: Any) -> Any:
        """The weighted mean of each query's neighbours' targets, in the kind of `X`."""
        check_is_fitted(self, "index_")
        values = self.index_._described.targets
        assert isinstance(values, Values)
        dtype = values.dtype if self.weights in ("uniform", None) else np.dtype(np.float64)
        finish = partial(voting.means, self.weights, dtype)
        return self._ask(X, finish, [Output(values.shape, dtype)])[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The coefficient of determination, R²."""
        return self._score(r2_score, self.predict(X), y, sample_weight)
