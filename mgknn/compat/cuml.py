"""The estimators as ``cuml.dask.neighbors`` spells them. docs/from-cuml.md lists what differs."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgknn.compat.methods import Searching, Supervised
from mgknn.compat.results import in_kind_of, squeezed
from mgknn.docstrings import filled
from mgknn.estimators import accuracy, classifier, regressor
from mgknn.inputs.lazy import header

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"]


@filled
class NearestNeighbors(Searching):
    """Exact nearest-neighbour search, as ``cuml.dask.neighbors.NearestNeighbors``.

    Parameters
    ----------
    {cuml parameters}

    Attributes
    ----------
    {n_cols}

    See Also
    --------
    mgknn.NearestNeighbors : Also has radius search, graphs, ``save`` and ``publish``.

    Notes
    -----
    {exactness}

    All arguments are keyword-only. Results for Dask queries are lazy.

    Examples
    --------
    >>> from mgknn.compat.cuml import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[0], [3], [7]]).kneighbors(return_distance=False)
    array([[0, 1],
           [1, 0],
           [2, 1]])
    """


@filled
class KNeighborsClassifier(Supervised, NearestNeighbors):
    """Classifier by the exact neighbours' vote, as ``cuml.dask.neighbors.KNeighborsClassifier``.

    Parameters
    ----------
    {weights}
    {cuml parameters}

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,), or a list with one for each output
        The labels, sorted.
    {n_cols}

    See Also
    --------
    mgknn.KNeighborsClassifier : The scikit-learn estimator, with ``save`` and ``publish``.

    Notes
    -----
    {exactness}

    All arguments are keyword-only. Results for Dask queries are lazy.

    Examples
    --------
    >>> from mgknn.compat.cuml import KNeighborsClassifier
    >>> model = KNeighborsClassifier(n_neighbors=2).fit([[0], [1], [2], [3]], [7, 7, 8, 8])
    >>> model.predict([[0.2], [2.9]])
    array([7, 8])
    """

    _estimator = classifier.KNeighborsClassifier

    @property
    def classes_(self) -> Any:
        """The labels that the columns of `predict_proba` stand for."""
        if self._model is None:
            raise AttributeError("This model is not fitted yet, so it has no classes_.")
        return self._model.classes_

    @filled
    def predict_proba(self, X: Any, convert_dtype: bool = True) -> Any:
        """Give each class's share of the vote.

        Parameters
        ----------
        {queries}
        {convert_dtype}

        Returns
        -------
        float32 array of shape (n_queries, n_classes), or a tuple with one an output
            In the order of ``classes_``. As in cuML, a frame gives frames only for several outputs.

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import KNeighborsClassifier
        >>> model = KNeighborsClassifier(n_neighbors=2).fit([[0], [1], [2], [3]], [7, 7, 8, 8])
        >>> model.predict_proba([[1.5]])
        array([[0.5, 0.5]], dtype=float32)
        """
        shares = self._fitted().predict_proba(X)
        if not self._model.outputs_2d_:
            return shares.astype(np.float32)
        return tuple(in_kind_of(header(X), each.astype(np.float32)) for each in shares)

    @filled
    def score(self, X: Any, y: Any, convert_dtype: bool = True) -> float:
        """Give the share of labels predicted rightly. As in cuML, each output counts on its own.

        Parameters
        ----------
        {queries}
        y : array, frame or Dask collection of shape (n_queries,) or (n_queries, n_outputs)
            The true labels.
        {convert_dtype}

        Returns
        -------
        float
            From 0 to 1.

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import KNeighborsClassifier
        >>> model = KNeighborsClassifier(n_neighbors=2).fit([[0], [1], [2], [3]], [7, 7, 8, 8])
        >>> model.score([[0.2], [2.9]], [7, 7])
        0.5
        """
        return float(self._fitted()._score(_share_right, X, squeezed(y), None))


@filled
class KNeighborsRegressor(Supervised, NearestNeighbors):
    """Regressor by the exact neighbours' mean, as ``cuml.dask.neighbors.KNeighborsRegressor``.

    Parameters
    ----------
    {weights}
    {cuml parameters}

    Attributes
    ----------
    {n_cols}

    See Also
    --------
    mgknn.KNeighborsRegressor : The scikit-learn estimator, with ``save`` and ``publish``.

    Notes
    -----
    {exactness}

    All arguments are keyword-only. Results for Dask queries are lazy.

    Examples
    --------
    >>> from mgknn.compat.cuml import KNeighborsRegressor
    >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
    >>> model.predict([[1.5]])
    array([0.5])
    """

    _estimator = regressor.KNeighborsRegressor


def _share_right(y: Any, predicted: Any, sample_weight: None) -> Any:
    return accuracy.matches(y, predicted).mean()
