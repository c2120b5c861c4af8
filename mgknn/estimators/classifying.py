"""What the two classifiers share: fitting labels, and the methods that predict them."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from mgknn.arrays import Array
from mgknn.docstrings import filled
from mgknn.estimators.accuracy import accuracy
from mgknn.estimators.supervised import SupervisedBase
from mgknn.index import Index
from mgknn.index.outputs import Output
from mgknn.inputs.targets import Labels, is_column


class ClassifierBase(ClassifierMixin, SupervisedBase):
    @filled
    def fit(self, X: Any, y: Any) -> Self:
        """Index the rows of `X` with their labels.

        Parameters
        ----------
        {rows or estimator}
        y : array, frame or Dask collection of shape (n_samples,) or (n_samples, n_outputs)
            Labels of any type that can be sorted, but not fractions. They are matched to `X` by
            position, however either is partitioned.

        Returns
        -------
        {self}

        Raises
        ------
        {fit errors}

        Warns
        -----
        DataConversionWarning
            If `y` is one column of a matrix. It is taken as a vector.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
        >>> model.classes_
        array(['a', 'b'], dtype='<U1')
        """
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
        classes = classes_of(index)
        self.outputs_2d_ = len(classes) > 1
        self.classes_ = classes if self.outputs_2d_ else classes[0]

    def _vote(self, X: Any, outputs: list[Output], shares: bool) -> Sequence[Any]:
        """Each output's shares of the vote, or one array of the winners."""
        raise NotImplementedError

    @filled
    def predict(self, X: Any) -> Any:
        """Predict each query's class: the one whose neighbours have the most weight.

        A tie goes to the class that is first in ``classes_``.

        Parameters
        ----------
        {queries or none}

        Returns
        -------
        labels : array of shape (n_queries,) or (n_queries, n_outputs)
            Of the type of `y`. Labels that are not numbers stay on the host; otherwise it is
            {result kind}

        Raises
        ------
        {query errors}

        See Also
        --------
        predict_proba : Each class's share of the vote.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
        >>> model.predict([[0.2], [2.9]])
        array(['a', 'b'], dtype='<U1')
        """
        return self._predict(self._named(X))

    def _predict(self, X: Any) -> Any:
        classes = classes_of(self.index_)
        output = Output((len(classes),) if self.outputs_2d_ else (), classes[0].dtype)
        return self._vote(X, [output], shares=False)[0]

    @filled
    def predict_proba(self, X: Any) -> Any:
        """Give each class's share of the weight of each query's neighbours.

        Parameters
        ----------
        {queries or none}

        Returns
        -------
        shares : float64 array of shape (n_queries, n_classes), or a list with one an output
            The columns are in the order of ``classes_``. An array is
            {result kind}

        Raises
        ------
        {query errors}

        See Also
        --------
        predict : The class with the largest share.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
        >>> model.predict_proba([[0.2]]).round(2)
        array([[0.67, 0.33]])
        """
        outputs = [Output((len(names),), np.float64) for names in classes_of(self._fitted())]
        shares = self._vote(self._named(X), outputs, shares=True)
        return list(shares) if self.outputs_2d_ else shares[0]

    @filled
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Give the accuracy: the share of queries whose labels are all predicted rightly.

        Parameters
        ----------
        {queries or none}
        y : array, frame or Dask collection of shape (n_queries,) or (n_queries, n_outputs)
            The true labels.
        {sample_weight}

        Returns
        -------
        float
            From 0 to 1.

        Raises
        ------
        {query errors}

        Notes
        -----
        Of Dask collections, only the predictions, `y` and the weights come to this process.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNeighborsClassifier(3).fit([[0], [1], [2], [3]], ["a", "a", "b", "b"])
        >>> model.score([[0.2], [2.9]], ["a", "a"])
        0.5
        """
        return self._score(accuracy, X, y, sample_weight)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def classes_of(index: Index) -> list[Array]:
    labels = index._described.targets
    assert isinstance(labels, Labels)
    return labels.classes
