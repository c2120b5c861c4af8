"""Classification by the neighbours' vote."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

from mgknn.arrays import to_host
from mgknn.docstrings import filled
from mgknn.estimators import radius_voting, voting
from mgknn.estimators.class_counts import class_counts
from mgknn.estimators.classifying import ClassifierBase, classes_of
from mgknn.estimators.searching import RadiusSearch
from mgknn.estimators.supervised import NearestSupervised, SupervisedBase
from mgknn.estimators.voting import Weights
from mgknn.index import Index
from mgknn.index.outputs import Output
from mgknn.inputs.lazy import is_lazy


@filled
class KNeighborsClassifier(ClassifierBase, NearestSupervised):
    """Classifier by the vote of each query's k nearest fitted rows, which it finds exactly.

    It has the interface of ``sklearn.neighbors.KNeighborsClassifier``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours vote.
    {weights}
    {estimator parameters}

    Attributes
    ----------
    {classifier attributes}
    {fitted attributes}

    See Also
    --------
    RadiusNeighborsClassifier : The vote of the rows within a radius.
    KNeighborsRegressor : The same neighbours' mean.
    NearestNeighbors : The search alone.

    Notes
    -----
    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> X, y = [[0], [1], [2], [3]], ["a", "a", "b", "b"]
    >>> knn = mgknn.KNeighborsClassifier(3).fit(X, y)
    >>> knn.predict([[1.1]])
    array(['a'], dtype='<U1')
    >>> knn.predict_proba([[1.1]]).round(2)
    array([[0.67, 0.33]])

    On a cluster, and with lazy predictions for Dask queries:

    >>> import dask.array as da
    >>> client = mgknn.local_cluster(2)  # doctest: +SKIP
    >>> knn = mgknn.KNeighborsClassifier(3, client=client).fit(X, y)
    >>> client.compute(knn.predict(da.from_array([[0.2], [2.9]]))).result()
    array(['a', 'b'], dtype='<U1')
    """

    def _vote(self, X: Any, outputs: list[Output], shares: bool) -> Sequence[Any]:
        count = voting.probabilities if shares else voting.labels
        return self._search(
            X, self._k(X), partial(count, self.weights, classes_of(self.index_)), outputs
        )


@filled
class RadiusNeighborsClassifier(ClassifierBase, RadiusSearch):
    """Classifier by the vote of the fitted rows within a radius, which it finds exactly.

    It has the interface of ``sklearn.neighbors.RadiusNeighborsClassifier``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    {radius}
    {radius weights}
    outlier_label : a label, one label an output, or "most_frequent", optional
        What a query with no neighbours gets. By default such a query is a ``ValueError``. A label
        that is not among the classes gives a warning, and probabilities that are all zero.
    {estimator parameters}

    Attributes
    ----------
    {classifier attributes}
    outlier_label_ : list with one label an output, or None
        What `outlier_label` comes to.
    {fitted attributes}

    See Also
    --------
    KNeighborsClassifier : The vote of a fixed number of rows.
    RadiusNeighborsRegressor : The same neighbours' mean.
    NearestNeighbors : The search alone.

    Notes
    -----
    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> model = mgknn.RadiusNeighborsClassifier(1.0, outlier_label="most_frequent")
    >>> model.fit([[0], [1], [5]], [7, 7, 8]).predict([[4.5], [50]])
    array([8, 7])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SupervisedBase._parameter_constraints,
        "outlier_label": [Integral, str, "array-like", None],
    }

    outlier_label: Any

    def __init__(
        self,
        radius: float = 1.0,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        outlier_label: Any = None,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _adopt(self, index: Index) -> None:
        # First, because it may raise.
        self.outlier_label_ = self._outlier_labels(index)
        super()._adopt(index)

    def _outlier_labels(self, index: Index) -> Any:
        given, classes = self.outlier_label, classes_of(index)
        if given is None:
            return None
        if isinstance(given, str) and given == "most_frequent":
            counts = class_counts(index, self.timeout)
            return [names[count.argmax()] for names, count in zip(classes, counts, strict=True)]
        labels: Any = [given] * len(classes) if np.isscalar(given) else given
        if len(labels) != len(classes):
            raise ValueError(
                f"The length of outlier_label: {given} is inconsistent with the output length: "
                f"{len(classes)}"
            )
        for names, label in zip(classes, labels, strict=True):
            if np.ndim(label):
                raise TypeError(
                    f"The outlier_label of classes {names} is supposed to be a scalar, got {label}."
                )
            if np.append(names, label).dtype != names.dtype:
                raise TypeError(
                    f"The dtype of outlier_label {label} is inconsistent with classes {names} in y."
                )
        return labels

    def _vote(self, X: Any, outputs: list[Output], shares: bool) -> Sequence[Any]:
        classes, labels = classes_of(self.index_), self.outlier_label_
        count = radius_voting.probabilities if shares else radius_voting.labels
        votes = self._search(
            X, self._radius(), partial(count, self.weights, classes, labels), outputs
        )
        for i, label in enumerate(() if labels is None or is_lazy(votes[0]) else labels):
            if (classes[i] == label).any():
                continue
            column = to_host(votes[i if shares else 0]).reshape(len(votes[0]), -1)
            if (~column.any(axis=1) if shares else column[:, i] == label).any():
                warnings.warn(
                    f"Outlier label {label} is not in training classes. All class probabilities "
                    "of outliers will be assigned with 0.",
                    stacklevel=3,
                )
        return votes
