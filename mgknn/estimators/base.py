"""What the estimators share: their parameters, fitting, and the checks on a query."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from mgknn.estimators import metrics, sources
from mgknn.estimators.saving import SavingEstimator
from mgknn.estimators.sources import Source
from mgknn.index import Index, pickling
from mgknn.index.outputs import Output
from mgknn.index.radius import Radius
from mgknn.index.request import ITSELF
from mgknn.inputs import tables
from mgknn.inputs.lazy import header
from mgknn.inputs.targets import TargetKind
from mgknn.search.metrics import Metric


class NeighborsBase(SavingEstimator, pickling.PickledByPublicName, BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
        "radius": [Interval(Real, 0, None, closed="both"), None],
        "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "p": [Interval(Real, 0, None, closed="right"), None],
        "metric_params": [dict, None],
        "n_jobs": [Integral, None],
    }

    metric: Any
    p: float
    metric_params: dict[str, Any] | None
    client: Any
    device: str
    replicas: int
    timeout: float | None

    def _keep_parameters(self, arguments: dict[str, Any]) -> None:
        """Store a constructor's arguments unchanged, as scikit-learn requires."""
        for name in arguments.keys() - {"self"}:
            setattr(self, name, arguments[name])

    def _resolve_metric(self) -> Metric:
        return metrics.resolve(self.metric, self.p, self.metric_params)

    def _fit(self, X: Any, y: Any = None, kind: TargetKind | None = None) -> Self:
        """Changes nothing unless it succeeds. The old index goes when nothing refers to it."""
        self._validate_params()
        metric = self._resolve_metric()
        if kind is not None and y is None:
            raise ValueError(
                f"This {type(self).__name__} estimator requires y to be passed, but the target y "
                "is None."
            )
        # Column names are checked on a stand-in, because bad ones raise.
        if not isinstance(named := X, BaseEstimator):
            named = BaseEstimator()
            validate_data(named, _header(X), skip_check_array=True, ensure_2d=False)
        source = sources.of(X, metric, self.client, self.timeout)
        names = getattr(named, "feature_names_in_", None)
        self._adopt(self._indexed(source, y, kind, metric))
        self.__dict__.pop("feature_names_in_", None)
        if names is not None:
            self.feature_names_in_ = names
        return self

    def _indexed(self, X: Source, y: Any, kind: TargetKind | None, metric: Metric) -> Index:
        place = X.client, self.device, self.replicas, self.timeout
        index = Index._build(X.rows, y, kind, metric, *place)
        index._lazy, index._columns, index._on_gpu = X.lazy, X.columns, X.on_gpu
        return index

    def _adopt(self, index: Index) -> None:
        """Set every fitted attribute but ``feature_names_in_``."""
        self.index_, metric = index, index._metric
        self.n_samples_fit_ = index._described.n_rows
        self.n_features_in_ = index._query_width
        self.effective_metric_, self.effective_metric_params_ = metrics.effective(
            self.metric, self.metric_params, metric
        )

    def _fitted(self) -> Index:
        if not hasattr(self, "index_"):
            check_is_fitted(self, "index_")
        return self.index_

    def _named(self, X: Any) -> Any:
        """`X`, once its column names have been checked against the fitted ones."""
        self._fitted()
        if X is None or X is ITSELF:
            return X
        names = getattr(self, "feature_names_in_", None)
        if names is not None or not isinstance(X, np.ndarray):
            tables.check_order(names, tables.column_names(header(X)), "X")
            validate_data(self, _header(X), reset=False, skip_check_array=True, ensure_2d=False)
        return X

    def _search(
        self,
        X: Any,
        reach: int | Radius,
        finish: Callable[[Any], Sequence[Any]],
        outputs: Sequence[Output],
    ) -> Sequence[Any]:
        return self.index_._search(X, reach, finish, outputs, self.timeout, type(self).__name__)

    def close(self) -> None:
        """Free the fitted rows' memory and files.

        Searches raise from then on, and so do lazy results that have yet to be computed. The
        estimator can be fitted again. Leaving a ``with`` block calls this.

        Examples
        --------
        >>> import mgknn
        >>> model = mgknn.NearestNeighbors().fit([[0], [1]])
        >>> model.close()
        >>> model.index_
        <mgknn.Index: 2 x 1, euclidean, closed>
        """
        if hasattr(self, "index_"):
            self.index_.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        inputs = tags.input_tags
        inputs.pairwise = inputs.positive_only = metrics.is_precomputed(self.metric)
        parameters = getattr(self, "p", 2), getattr(self, "metric_params", None)
        inputs.sparse = inputs.pairwise or metrics.takes_sparse(self.metric, *parameters)
        inputs.allow_nan = self.metric == "nan_euclidean"
        return tags

    def __sklearn_clone__(self) -> Self:
        """A live client cannot be copied, so clones share it."""
        detached = copy.copy(self)
        detached.client = None
        twin: Self = super(NeighborsBase, detached).__sklearn_clone__()
        twin.client = self.client
        return twin

    def __copy__(self) -> Self:
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A fitted pickle holds the rows, and loads with no cluster.

        An unfitted one is on its way to be fitted, as joblib does it, so it keeps the address.
        """
        address = getattr(getattr(self.client, "scheduler", None), "address", None)
        address = self.client if isinstance(self.client, str) else address
        client = None if hasattr(self, "index_") else address
        return pickling.versioned({**cast(Any, super().__getstate__()), "client": client})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(pickling.checked(state))


def _header(X: Any) -> Any:
    """What carries the feature names of X. An embedding's column does not name its features."""
    return None if tables.may_hold_embedding(meta := header(X)) else tables.without_row_labels(meta)
