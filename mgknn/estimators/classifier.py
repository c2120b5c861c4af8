"""Classification by the neighbours' vote."""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score
from sklearn.utils.validation import check_is_fitted

from mgknn.arrays import Array
from mgknn.estimators import voting
from mgknn.estimators.supervised import SupervisedBase
from mgknn.index import Index
from mgknn.inputs.targets import Labels
from mgknn.queries import Output


class KNeighborsClassifier(ClassifierMixin, SupervisedBase):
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

    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of `X` with their labels: one a row, or one a row and output."""
        if tuple(getattr(y, "shape", ()))[1:] == (1,):
            warnings.warn(
                "A column-vector y was passed when a 1d array was expected. Please change the "
                "shape of y to (n_samples,), for example using ravel().",
                DataConversionWarning,
                stacklevel=2,
            )
        return self._fit(X, y, Labels)

    def _adopt(self, index: Index) -> None:
        super()._adopt(index)
        classes = self._classes()
        self.outputs_2d_ = len(classes) > 1
        self.classes_ = classes if self.outputs_2d_ else classes[0]

    def _classes(self) -> list[Array]:
        check_is_fitted(self, "index_")
        labels = self.index_._described.targets
        assert isinstance(labels, Labels)
        return labels.classes

    def predict(self, X: Any) -> Any:
        """Each query's class, in the kind of `X`. Labels that are not numbers stay on the host."""
        classes = self._classes()
        output = Output((len(classes),) if self.outputs_2d_ else (), classes[0].dtype)
        return self._ask(X, partial(voting.labels, self.weights, classes), [output])[0]

    def predict_proba(self, X: Any) -> Any:
        """Each class's share of the vote, in the order of ``classes_``; a list for many outputs."""
        sizes = [len(names) for names in self._classes()]
        outputs = [Output((size,), np.float64) for size in sizes]
        shares = self._ask(X, partial(voting.probabilities, self.weights, sizes), outputs)
        return list(shares) if self.outputs_2d_ else shares[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of queries whose labels are all predicted rightly."""
        return self._score(_accuracy, self.predict(X), y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _accuracy(y: Any, predicted: Array, sample_weight: Any) -> Any:
    """scikit-learn's accuracy, which itself refuses bytes, and several outputs of many classes."""
    if (predicted.ndim == 2 or predicted.dtype.kind == "S") and np.shape(y) == predicted.shape:
        right = (np.asarray(y) == predicted).reshape(len(predicted), -1)
        return np.average(right.all(axis=1), weights=sample_weight)
    return accuracy_score(y, predicted, sample_weight=sample_weight)
