"""Classification by the neighbours' vote."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from functools import partial
from numbers import Integral, Number
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score

from mgknn.arrays import Array, to_host
from mgknn.estimators import radius_voting, voting
from mgknn.estimators.class_counts import class_counts
from mgknn.estimators.searching import RadiusSearch
from mgknn.estimators.supervised import NearestSupervised, SupervisedBase
from mgknn.estimators.voting import Weights
from mgknn.index import Index
from mgknn.index.outputs import Output
from mgknn.inputs.lazy import is_lazy
from mgknn.inputs.targets import Labels, is_column


class _Classifier(ClassifierMixin, SupervisedBase):
    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of `X` with their labels: one a row, or one a row and output."""
        if is_column(y):
            warnings.warn(
                "A column-vector y was passed when a 1d array was expected. Please change the "
                "shape of y to (n_samples,), for example using ravel().",
                DataConversionWarning,
                stacklevel=2,
            )
        return self._fit(X, y, Labels)

    def _adopt(self, index: Index) -> None:
        super()._adopt(index)
        classes = _classes(index)
        self.outputs_2d_ = len(classes) > 1
        self.classes_ = classes if self.outputs_2d_ else classes[0]

    def _vote(self, X: Any, outputs: list[Output], shares: bool) -> Sequence[Any]:
        """Each output's shares of the vote, or one array of the winners."""
        raise NotImplementedError

    def predict(self, X: Any) -> Any:
        """Each query's class, in the kind of `X`. Labels that are not numbers stay on the host."""
        return self._predict(self._named(X))

    def _predict(self, X: Any) -> Any:
        classes = _classes(self.index_)
        output = Output((len(classes),) if self.outputs_2d_ else (), classes[0].dtype)
        return self._vote(X, [output], shares=False)[0]

    def predict_proba(self, X: Any) -> Any:
        """Each class's share of the vote, in the order of ``classes_``; a list for many outputs."""
        outputs = [Output((len(names),), np.float64) for names in _classes(self._fitted())]
        shares = self._vote(self._named(X), outputs, shares=True)
        return list(shares) if self.outputs_2d_ else shares[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of queries whose labels are all predicted rightly."""
        return self._score(_accuracy, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


class KNeighborsClassifier(_Classifier, NearestSupervised):
    """Exact k-nearest-neighbour classifier, as ``sklearn.neighbors.KNeighborsClassifier``.

    Parameters
    ----------
    n_neighbors : int, default=5
    weights : {"uniform", "distance"} or callable, default="uniform"
        A callable maps an array of distances to an array of weights.
    {shared parameters}

    Examples
    --------
    >>> import mgknn
    >>> knn = mgknn.KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
    >>> knn.predict([[1.1]])
    array(['a'], dtype='<U1')
    """

    def _vote(self, X: Any, outputs: list[Output], shares: bool) -> Sequence[Any]:
        count = voting.probabilities if shares else voting.labels
        return self._search(
            X, self._k(X), partial(count, self.weights, _classes(self.index_)), outputs
        )


class RadiusNeighborsClassifier(_Classifier, RadiusSearch):
    """Classifier by the vote within a radius, as ``sklearn.neighbors.RadiusNeighborsClassifier``.

    Parameters
    ----------
    radius : float, default=1.0
    weights : {"uniform", "distance"} or callable, default="uniform"
        A callable maps an object array, with one array of distances a query, to their weights.
    outlier_label : a label, one label an output, or "most_frequent", optional
        What a query with no neighbours gets. By default such a query is an error.
    {shared parameters}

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
        metric: str = "minkowski",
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
        given, classes = self.outlier_label, _classes(index)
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
        classes, labels = _classes(self.index_), self.outlier_label_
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


def _classes(index: Index) -> list[Array]:
    labels = index._described.targets
    assert isinstance(labels, Labels)
    return labels.classes


def matches(y: Array, predicted: Array) -> Array:
    """Whether each query's label is right, for each output.

    scikit-learn's own comparison refuses several outputs of many classes, and some types of label.
    """
    if not len(y):
        raise ValueError("X has no rows, so there is nothing to score.")
    y, predicted = y.reshape(len(y), -1), predicted.reshape(len(y), -1)
    if y.shape != predicted.shape:
        raise ValueError(f"y has shape {y.shape}, but the predictions have {predicted.shape}.")
    for classes, ours in zip(Labels.survey(y, "y").classes, predicted.T, strict=True):
        # Among labels held as objects, an outlier's may be of any sort.
        if _sort_of(classes[0]) not in map(_sort_of, ours):
            raise ValueError(
                f"Mix of label input types: y has labels such as {classes[0]!r}, but the fitted "
                f"ones are such as {ours[0]!r}."
            )
    return y == predicted


def _sort_of(label: Any) -> list[bool]:
    return [isinstance(label, sort) for sort in (str, bytes, Number | np.bool_)]


def _accuracy(y: Array, predicted: Array, sample_weight: Any) -> Any:
    right = matches(y, predicted).all(axis=1)
    return accuracy_score(np.ones_like(right), right, sample_weight=sample_weight)
