"""What the estimators share: their parameters, fitting, and the checks on a query."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self, cast

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from mgknn.estimators.saving import SavingEstimator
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

    metric: str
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
        extra = dict(self.metric_params or {})
        if "p" in extra and self.p is not None:
            warnings.warn(
                "Parameter p is found in metric_params. The corresponding parameter from __init__ "
                "is ignored.",
                SyntaxWarning,
                stacklevel=4,
            )
        metric = Metric.resolve(self.metric, extra.get("p", self.p), extra.get("w"))
        known = ("p", "w") if self.metric in ("minkowski", "p") else ()
        if unsupported := [n for n, value in extra.items() if n not in known and value is not None]:
            raise ValueError(
                f"metric_params {unsupported} are not supported for the metric {self.metric!r}. "
                "Only minkowski has any: 'p' and 'w'."
            )
        if 0 < metric.p < 1:
            warnings.warn(
                "Mind that for 0 < p < 1, Minkowski metrics are not distance metrics.", stacklevel=4
            )
        if metric.name == "inner_product":
            raise ValueError(
                "The metric 'inner_product' is not a distance, so the estimators do not take it. "
                "Use mgknn.Index.build(X, metric='inner_product')."
            )
        return metric

    def _fit(self, X: Any, y: Any = None, kind: TargetKind | None = None) -> Self:
        """Changes nothing unless it succeeds. The old index goes when nothing refers to it."""
        self._validate_params()
        metric = self._resolve_metric()
        if kind is not None and y is None:
            raise ValueError(
                f"This {type(self).__name__} estimator requires y to be passed, but the target y "
                "is None."
            )
        # Column names are checked on a stand-in first, because bad ones raise.
        validate_data(BaseEstimator(), _header(X), skip_check_array=True, ensure_2d=False)
        self._adopt(self._indexed(X, y, kind, metric))
        validate_data(self, _header(X), skip_check_array=True, ensure_2d=False)
        return self

    def _indexed(self, X: Any, y: Any, kind: TargetKind | None, metric: Metric) -> Index:
        place = self.client, self.device, self.replicas, self.timeout
        return Index._build(X, y, kind, metric, *place)

    def _adopt(self, index: Index) -> None:
        """Set every fitted attribute but ``feature_names_in_``."""
        self.index_, metric = index, index._metric
        self.n_samples_fit_ = index._described.n_rows
        self.n_features_in_ = index._described.width
        self.effective_metric_ = metric.name if self.metric == "minkowski" else self.metric
        weights = np.array(metric.weights) if metric.weights else None
        self.effective_metric_params_ = {"p": metric.p, "w": weights} if metric.p else {}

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
