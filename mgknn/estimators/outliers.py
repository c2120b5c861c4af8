"""Outlier and novelty detection by local density."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OutlierMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if

from mgknn.docstrings import filled
from mgknn.estimators import densities
from mgknn.estimators.searching import NearestSearch
from mgknn.estimators.sources import Source, of_index
from mgknn.index import Index, memory
from mgknn.index.outputs import Output
from mgknn.index.own_rows import targets_of
from mgknn.index.request import overflow
from mgknn.inputs.lazy import is_lazy
from mgknn.inputs.targets import TargetKind, Values
from mgknn.progress import Progress
from mgknn.search.metrics import Metric

#: The threshold of the method's paper, and a score that only identical rows bring about.
_USUAL_OFFSET, _ABSURD = -1.5, -1e7


def _only_if(novelty: bool) -> Any:
    def check(model: LocalOutlierFactor) -> bool:
        if bool(model.novelty) != novelty:
            raise AttributeError(
                f"This method needs novelty={novelty}. With novelty=True, predict, score_samples "
                "and decision_function judge new rows; with False, fit_predict judges the fitted "
                "ones. Their scores are in negative_outlier_factor_ either way."
            )
        return True

    return available_if(check)


@filled
class LocalOutlierFactor(OutlierMixin, NearestSearch):
    """Detector of rows that lie in sparser surroundings than their exact nearest neighbours do.

    It has the interface of ``sklearn.neighbors.LocalOutlierFactor``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    n_neighbors : int, default=20
        How many neighbours a density rests on. With too few rows, it is all the others.
    contamination : "auto" or float in (0, 0.5], default="auto"
        The share of the fitted rows that count as outliers. With ``"auto"``, those whose factor
        is above 1.5 do.
    novelty : bool, default=False
        If true, `predict`, `decision_function` and `score_samples` judge new rows. If false,
        `fit_predict` judges the fitted ones.
    {estimator parameters}

    Attributes
    ----------
    negative_outlier_factor_ : float64 ndarray of shape (n_samples,)
        Each fitted row's score: near -1 for an ordinary row, and lower for an outlier.
    offset_ : float
        The score below which a row is an outlier. Loading or attaching works it out anew, so only a
        pickle keeps a value that you have set.
    n_neighbors_ : int
        How many neighbours are in use.
    {fitted attributes}

    See Also
    --------
    NearestNeighbors : The search alone.

    Notes
    -----
    A fit brings each row's neighbours to this process, at 16 bytes a neighbour. The rows of a Dask
    collection stay on the workers.

    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> mgknn.LocalOutlierFactor(2).fit_predict([[0], [1], [2], [3], [50]])
    array([ 1,  1,  1,  1, -1])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NearestSearch._parameter_constraints,
        "n_neighbors": [Interval(Integral, 1, None, closed="left")],
        "contamination": [StrOptions({"auto"}), Interval(Real, 0, 0.5, closed="right")],
        "novelty": ["boolean"],
    }
    del _parameter_constraints["radius"]

    contamination: float | str
    novelty: bool

    def __init__(
        self,
        n_neighbors: int = 20,
        *,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        contamination: float | str = "auto",
        novelty: bool = False,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @filled
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of `X`, and score each of them.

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

        Warns
        -----
        UserWarning
            If there are fewer rows than `n_neighbors`, or identical rows spoil the scores.

        Examples
        --------
        >>> import mgknn
        >>> mgknn.LocalOutlierFactor(1).fit([[0], [1], [5]]).negative_outlier_factor_.round(2)
        array([-1., -1., -4.])
        """
        self._fit(X)
        if self.n_neighbors > self.n_samples_fit_:
            warnings.warn(
                f"n_neighbors is {self.n_neighbors}, but X has only {self.n_samples_fit_} rows, so "
                f"{self.n_neighbors_} neighbours are used.",
                stacklevel=2,
            )
        if not self.novelty and self.negative_outlier_factor_.min() < _ABSURD:
            warnings.warn(
                "Some rows have more duplicates than n_neighbors, so their neighbours' scores mean "
                "little. Raise n_neighbors, or drop the duplicates.",
                stacklevel=2,
            )
        return self

    def _indexed(self, X: Source, y: Any, kind: TargetKind | None, metric: Metric) -> Index:
        """The rows are indexed again with their densities, which then travel, save and pickle as a
        regressor's targets do."""
        with super()._indexed(X, None, None, metric) as bare:
            # A lazy source may differ from run to run.
            X = of_index(bare, X.client, self.timeout) if is_lazy(X.rows) else X
            return super()._indexed(X, self._densities(bare), Values, metric)

    def _densities(self, bare: Index) -> Any:
        n_rows = bare._described.n_rows
        if n_rows == 1:
            raise ValueError("X has only 1 sample, but a density needs at least one other row.")
        k = min(self.n_neighbors, n_rows - 1)
        memory.check_result([Output((k, 2), np.float64)], n_rows, k, None)
        found = bare._copy(_on_gpu=False)._neighbors(None, k, self.timeout, type(self).__name__)
        if is_lazy(found[0]):
            with Progress(self.timeout, "mgknn fit") as progress:
                found = tuple(bare._open().compute(list(found), progress))
        for row in np.flatnonzero(np.isnan(found[0][:, -1]))[:1]:
            raise ValueError(
                f"Row {row} of X has a column in common with fewer than {k} other rows, so it has "
                "no density. Drop it, or lower n_neighbors."
            )
        with np.errstate(all="ignore"):
            kept = densities.of_fitted_rows(*found)
        for row, _ in np.argwhere(~np.isfinite(kept))[:1]:
            raise overflow(row, "X")
        return kept

    def _adopt(self, index: Index) -> None:
        kept, share = targets_of(index, self.timeout), self.contamination
        if (key := f"offset {share}") not in index._memo and not isinstance(share, str):
            index._memo[key] = float(np.percentile(kept[:, densities.SCORE], 100 * share))
        super()._adopt(index)
        self.negative_outlier_factor_ = kept[:, densities.SCORE]
        self.offset_ = index._memo.get(key, _USUAL_OFFSET)
        self.n_neighbors_ = min(self.n_neighbors, self.n_samples_fit_ - 1)
        self._as_fitted = {"n_neighbors": self.n_neighbors, "contamination": share}

    def _saved_parameters(self) -> dict[str, Any]:
        return super()._saved_parameters() | self._as_fitted

    @_only_if(novelty=False)  # type: ignore[untyped-decorator]
    @filled
    def fit_predict(self, X: Any, y: Any = None) -> Any:
        """Fit, and tell the outliers among the rows of `X`. It needs ``novelty=False``.

        Parameters
        ----------
        {rows or estimator}
        {unused y}

        Returns
        -------
        labels : int64 ndarray of shape (n_samples,)
            -1 for an outlier, and else 1. It is in memory, whatever `X` is.

        Raises
        ------
        {fit errors}

        Examples
        --------
        >>> import mgknn
        >>> mgknn.LocalOutlierFactor(1).fit_predict([[0], [1], [5]])
        array([ 1,  1, -1])
        """
        return self.fit(X)._fitted_labels()

    def _fitted_labels(self) -> Any:
        self._fitted()
        return densities.signs(self.negative_outlier_factor_ - self.offset_)

    @_only_if(novelty=True)  # type: ignore[untyped-decorator]
    @filled
    def predict(self, X: Any = None) -> Any:
        """Tell the outliers among new rows. It needs ``novelty=True``.

        Parameters
        ----------
        {queries or none}

        Returns
        -------
        labels : int64 array of shape (n_queries,)
            -1 for an outlier, and else 1. With no queries it is in memory; otherwise it is
            {result kind}

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> import mgknn
        >>> mgknn.LocalOutlierFactor(1, novelty=True).fit([[0], [1], [2]]).predict([[1.5], [9]])
        array([ 1, -1])
        """
        return self._fitted_labels() if X is None else self._judge(X, densities.labels, np.int64)

    @_only_if(novelty=True)  # type: ignore[untyped-decorator]
    @filled
    def decision_function(self, X: Any) -> Any:
        """Give new rows' scores less ``offset_``. It needs ``novelty=True``.

        Parameters
        ----------
        {queries}

        Returns
        -------
        margins : float64 array of shape (n_queries,)
            Negative for an outlier. It is
            {result kind}

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.LocalOutlierFactor(1, novelty=True).fit([[0], [1], [2]])
        >>> model.decision_function([[1.5], [9]]).round(2)
        array([ 0.5, -5.5])
        """
        return self._judge(X, densities.scores, np.float64)

    @_only_if(novelty=True)  # type: ignore[untyped-decorator]
    @filled
    def score_samples(self, X: Any) -> Any:
        """Give new rows' outlier factors, negated. It needs ``novelty=True``.

        Parameters
        ----------
        {queries}

        Returns
        -------
        scores : float64 array of shape (n_queries,)
            Near -1 for an ordinary row, and lower for an outlier. It is
            {result kind}

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.LocalOutlierFactor(1, novelty=True).fit([[0], [1], [2]])
        >>> model.score_samples([[1.5], [9]]).round(2)
        array([-1., -7.])
        """
        return self._judge(X, densities.scores, np.float64, shifted=False)

    def _judge(self, X: Any, finish: Callable[..., Any], dtype: Any, shifted: bool = True) -> Any:
        X = self._named(X)
        finish = partial(finish, self.offset_ if shifted else 0.0)
        return self._search(X, self.n_neighbors_, finish, [Output((), dtype)])[0]
