"""Filling the gaps of a table from its rows' neighbours."""

from __future__ import annotations

from dataclasses import replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.impute import MissingIndicator
from sklearn.utils._param_validation import Interval, MissingValues, StrOptions

from mgknn.docstrings import filled
from mgknn.estimators.base import NeighborsBase
from mgknn.estimators.donors import Donors, Imputation
from mgknn.estimators.sources import Source
from mgknn.estimators.voting import Weights
from mgknn.index import Index
from mgknn.index.filtered import FilteredRows
from mgknn.index.outputs import Output
from mgknn.inputs.lazy import header, is_lazy, lazy_matrix
from mgknn.inputs.matrices import with_nan_for
from mgknn.inputs.targets import TargetKind
from mgknn.search.functions import Function
from mgknn.search.metrics import CALLABLE, Metric


def _with_nan(block: Any, marker: float, block_id: tuple[int, ...] = (0,)) -> Any:
    return with_nan_for(marker, block, f"X (partition {block_id[0]})")


@filled
class KNNImputer(TransformerMixin, NeighborsBase):
    """Transformer that fills each gap with the mean of the exact nearest rows that have its column.

    It has the interface of ``sklearn.impute.KNNImputer``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    missing_values : number, NaN, None or pandas.NA, default=numpy.nan
        What marks a gap. The last three all stand for NaN and for a table's nulls.
    n_neighbors : int, default=5
        How many rows fill a gap, if so many have its column.
    {weights}
    metric : "nan_euclidean" or callable, default="nan_euclidean"
        The Euclidean distance over the columns that both rows have, scaled up to the full width.
        Or ``metric(a, b, missing_values=...)``, which is called for every pair on the CPU, may
        return NaN for rows that cannot be compared, and cannot be saved.
    copy : bool, default=True
        Has no effect: `X` is never changed.
    add_indicator : bool, default=False
        Whether the result has one more column for each that had gaps in the fit, with 1 for a gap.
    keep_empty_features : bool, default=False
        Whether a column that had no value in the fit stays, as zeros. Otherwise it is dropped.
    {client}
    {device, replicas and timeout}

    Attributes
    ----------
    indicator_ : sklearn.impute.MissingIndicator or None
        With `add_indicator`, its ``features_`` are the columns that are flagged.
    {fitted rows}

    See Also
    --------
    NearestNeighbors : The search alone, with ``metric="nan_euclidean"``.

    Notes
    -----
    A row that has no column in common with the query does not count. If none counts, the gap gets
    the column's mean. The estimator keeps one bit for each fitted value in this process.

    {estimator notes}

    Examples
    --------
    >>> import mgknn, numpy as np
    >>> mgknn.KNNImputer(n_neighbors=2).fit_transform([[0, 1], [1, 3], [9, 9], [0, np.nan]])[-1]
    array([0., 2.])
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "missing_values": [MissingValues(numeric_only=True), None],
        "n_neighbors": [Interval(Integral, 1, None, closed="left")],
        "weights": [StrOptions({"uniform", "distance"}), callable, None],
        "metric": [StrOptions({"nan_euclidean"}), callable],
        **{name: ["boolean"] for name in ("copy", "add_indicator", "keep_empty_features")},
    }

    missing_values: Any
    n_neighbors: int
    weights: Weights
    add_indicator: bool
    keep_empty_features: bool

    def __init__(
        self,
        *,
        missing_values: Any = np.nan,
        n_neighbors: int = 5,
        weights: Weights = "uniform",
        metric: Any = "nan_euclidean",
        copy: bool = True,
        add_indicator: bool = False,
        keep_empty_features: bool = False,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @filled
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of `X`, which may have gaps.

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

        Examples
        --------
        >>> import mgknn
        >>> mgknn.KNNImputer(missing_values=-1).fit([[0, 1], [2, -1]]).n_features_in_
        2
        """
        return self._fit(X)

    def _marker(self) -> float:
        return float(self.missing_values) if isinstance(self.missing_values, Real) else np.nan

    def _resolve_metric(self) -> Metric:
        if not callable(self.metric):
            return Metric(self.metric)
        keywords = {"missing_values": self.missing_values}
        return Metric(CALLABLE, function=Function(self.metric, keywords, self._marker()))

    def _indexed(self, X: Source, y: Any, kind: TargetKind | None, metric: Metric) -> Index:
        if not (np.isnan(marker := self._marker()) or X.has_gaps):
            if is_lazy(X.rows):
                rows = lazy_matrix(X.rows)
                meta = header(rows).astype(float)
                X = replace(X, rows=rows.map_blocks(_with_nan, marker=marker, meta=meta))
            else:
                X = replace(X, rows=with_nan_for(marker, X.rows))
        return super()._indexed(X, y, kind, metric)

    def _adopt(self, index: Index) -> None:
        donors, indicator, marker = Donors.of(index, self.timeout), None, self._marker()
        if self.add_indicator:
            like_them = np.where(donors.counts < len(donors.bits), marker, float(marker == 0))
            indicator = MissingIndicator(missing_values=marker, error_on_new=False).fit([like_them])
        self.index_, self.n_features_in_, self.indicator_ = index, len(donors.counts), indicator
        self.n_samples_fit_ = len(donors.bits)

    def _kept(self) -> Any:
        counts = Donors.of(self._fitted(), self.timeout).counts
        return np.flatnonzero((counts > 0) | self.keep_empty_features)

    def _saved_parameters(self) -> dict[str, Any]:
        """The format has no ``pandas.NA``."""
        same = {} if isinstance(self.missing_values, Real) else {"missing_values": np.nan}
        return super()._saved_parameters() | same | {"add_indicator": self.indicator_ is not None}

    @filled
    def transform(self, X: Any) -> Any:
        """Fill the gaps of `X` from the fitted rows.

        Parameters
        ----------
        {queries}

        Returns
        -------
        filled : array of shape (n_queries, n_features_out)
            float64, unless `X` is an array or an in-memory frame of narrower floats. It is
            {result kind}

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNNImputer(missing_values=-1, n_neighbors=1).fit([[0, 1], [5, 7]])
        >>> model.transform([[4, -1]])
        array([[4., 7.]])
        """
        if self._named(X) is None:
            raise ValueError("Expected 2D array for X, got None instead.")
        kept, lazy = self._kept(), is_lazy(X)
        flagged = kept[:0] if self.indicator_ is None else self.indicator_.features_
        narrow = lazy and hasattr(type(X), "numblocks") and X.dtype in (np.float16, np.float32)
        request = Imputation(
            reach=int(self.n_neighbors),
            finish=list,
            outputs=[Output((len(kept) + len(flagged),), X.dtype if narrow else np.float64)],
            width=self.n_features_in_,
            hit_bytes=16,
            timeout=self.timeout,
            asker=type(self).__name__,
            gaps=True,
            donors=Donors.of(self.index_, self.timeout),
            marker=self._marker(),
            weights=self.weights,
            kept=kept,
            flagged=flagged,
            as_given=not lazy,
        )

        def fill(fixed: Index) -> Any:
            assert fixed._fixed is not None
            rows = FilteredRows(fixed._fixed, fixed._described, None, False)
            return fixed._answer(request, rows, X)[0]

        return self.index_._with(self.timeout)._read(fill, self.index_._outlasts(X))

    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Name the columns that `transform` gives.

        Parameters
        ----------
        input_features : list of str, optional
            The names of the columns of `X`. By default the fitted ones, or else x0, x1 and so on.

        Returns
        -------
        names : object ndarray of shape (n_features_out,)
            The columns that are kept, and then any indicators.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.KNNImputer(missing_values=-1, add_indicator=True).fit([[0, 1], [2, -1]])
        >>> model.get_feature_names_out(["a", "b"]).tolist()
        ['a', 'b', 'missingindicator_b']
        """
        names = OneToOneFeatureMixin.get_feature_names_out(self, input_features)
        flags = [] if self.indicator_ is None else self.indicator_.get_feature_names_out(names)
        return np.array([*names[self._kept()], *flags], object)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = bool(np.isnan(self._marker()))
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
