"""What the estimators share: their parameters, fitting, and ``kneighbors``."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from sklearn.base import BaseEstimator
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted, validate_data

from mgknn.arrays import Array
from mgknn.estimators.kept import KeptEstimator
from mgknn.index import Index
from mgknn.inputs.partitions import is_lazy
from mgknn.inputs.targets import TargetKind
from mgknn.queries import Output
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors

_SHARED_PARAMETERS = """algorithm, leaf_size, n_jobs
        Accepted as in scikit-learn. They cannot change an exact answer, and have no effect.
    metric : str, default="minkowski"
        ``euclidean``, ``sqeuclidean``, ``cosine``, ``manhattan``, ``chebyshev``, ``minkowski``,
        or one of scikit-learn's aliases for these.
    p : float, default=2
        The power of the minkowski metric.
    metric_params : dict, optional
        May hold ``p``, which then replaces the parameter.
    client : distributed.Client or scheduler address, optional
        Where to run. By default, on the current client if X is a Dask collection and there is
        one, else in this process.
    device : {"auto", "gpu", "cpu"}, default="auto"
        Decided on each worker. ``"gpu"`` is an error where there is none.
    replicas : int, default=2
        Copies of each shard, at most one a worker.
    timeout : float, optional
        Seconds that one call may take. Stalls are caught regardless."""


class NeighborsBase(KeptEstimator, BaseEstimator):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "n_neighbors": [Interval(Integral, 1, None, closed="left"), None],
        "algorithm": [StrOptions({"auto", "ball_tree", "kd_tree", "brute"})],
        "leaf_size": [Interval(Integral, 1, None, closed="left")],
        "p": [Interval(Real, 0, None, closed="right"), None],
        "metric_params": [dict, None],
        "n_jobs": [Integral, None],
    }

    n_neighbors: int
    metric: str
    p: float
    metric_params: dict[str, Any] | None
    client: Any
    device: str
    replicas: int
    timeout: float | None

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        cls.__doc__ = cls.__doc__ and cls.__doc__.replace("{shared parameters}", _SHARED_PARAMETERS)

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
        metric = Metric.resolve(self.metric, extra.pop("p", self.p))
        if unsupported := [name for name, value in extra.items() if value is not None]:
            raise ValueError(f"metric_params {unsupported} are not supported; only 'p' is.")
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
        validate_data(BaseEstimator(), _header(X), skip_check_array=True)
        index = Index._build(
            X, y, kind, metric, self.client, self.device, self.replicas, self.timeout
        )
        validate_data(self, _header(X), skip_check_array=True)
        self._adopt(index)
        return self

    def _adopt(self, index: Index) -> None:
        """Set every fitted attribute but ``feature_names_in_``."""
        self.index_, metric = index, index._metric
        self.n_samples_fit_ = index._described.n_rows
        self.n_features_in_ = index._described.width
        self.effective_metric_ = metric.name
        self.effective_metric_params_ = {"p": metric.p, "w": None} if metric.p else {}

    def _prepare(self, X: Any, n_neighbors: int | None = None) -> tuple[Index, int]:
        check_is_fitted(self, "index_")
        index = self.index_
        if X is not None:
            validate_data(self, _header(X), reset=False, skip_check_array=True, ensure_2d=False)
        k = self.n_neighbors if n_neighbors is None else n_neighbors
        return index, index._checked_k(k, "n_neighbors", X)

    def _ask(
        self, X: Any, finish: Callable[[Neighbors], Sequence[Array]], outputs: Sequence[Output]
    ) -> Sequence[Any]:
        index, k = self._prepare(X)
        return index._ask(X, k, finish, outputs, self.timeout, type(self).__name__)

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest fitted rows, ordered by (distance, position).

        Parameters
        ----------
        X : NumPy, CuPy or Dask array of shape (n_queries, n_features), optional
            By default each fitted row is a query, and is left out of its own neighbours.
        n_neighbors : int, optional
            By default, the estimator's.
        return_distance : bool, default=True

        Returns
        -------
        distances : float64 array of shape (n_queries, n_neighbors), if `return_distance`
        positions : int64 array of shape (n_queries, n_neighbors)
            Both are of the kind of `X`, or else of the fitted input. Dask arrays are lazy.
        """
        index, k = self._prepare(X, n_neighbors)
        found = index._neighbors(X, k, self.timeout, type(self).__name__)
        return found if return_distance else found[1]

    def close(self) -> None:
        """Free the fitted index's memory and files. The estimator can be fitted again."""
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
        """A pickle holds the rows, and loads with no cluster."""
        return {**super().__getstate__(), "client": None}


def _header(X: Any) -> Any:
    """What carries the column names of X, without computing it."""
    return getattr(X, "_meta", None) if is_lazy(X) else X
