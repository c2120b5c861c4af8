"""What the classifiers and the regressors share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
from sklearn.base import MultiOutputMixin
from sklearn.utils._param_validation import StrOptions

from mgknn.arrays import Array, to_host
from mgknn.estimators.base import NeighborsBase
from mgknn.estimators.searching import NearestSearch
from mgknn.estimators.voting import Weights
from mgknn.inputs.dataset import check_same_length
from mgknn.inputs.lazy import delayed_partitions, is_lazy, lazy_matrix, warn_of_separate_shuffles
from mgknn.inputs.lossless import in_one_type
from mgknn.inputs.targets import as_targets
from mgknn.progress import Progress


class SupervisedBase(MultiOutputMixin, NeighborsBase):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeighborsBase._parameter_constraints,
        "weights": [StrOptions({"uniform", "distance"}), callable, None],
    }

    weights: Weights

    def _predict(self, X: Any) -> Any:
        """For queries whose column names have been checked."""
        raise NotImplementedError

    def _score(self, measure: Callable[..., Any], X: Any, y: Any, weight: Any) -> float:
        """Only predictions and targets come to this process, and all from one computation."""
        warn_of_separate_shuffles(self._named(X), y)
        warn_of_separate_shuffles(X, weight, "sample_weight")
        if is_lazy(X):
            X = lazy_matrix(X, alone=not is_lazy(y) and not is_lazy(weight))
        given = {"X": self._predict(X), "y": y, "sample_weight": weight}
        lazy = {n: delayed_partitions(v, n) for n, v in given.items() if is_lazy(v)}
        with Progress(self.timeout, "mgknn score") as progress:
            parts = [part for each in lazy.values() for part in each]
            sources = [given[name] for name in lazy]
            done = iter(self.index_._compute(parts, sources, progress) if parts else ())
        for name, each in lazy.items():
            given[name] = _joined([next(done) for _ in each], name)
        predicted, y = to_host(given["X"]), as_targets(given["y"])
        check_same_length(len(predicted), len(y))
        if weight is not None:
            weight = as_targets(given["sample_weight"], "sample_weight")
        return float(measure(y, predicted, sample_weight=weight))


class NearestSupervised(SupervisedBase, NearestSearch):
    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: Any = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())


def _joined(parts: list[Any], name: str) -> Array:
    check = (lambda part, _: to_host(part)) if name == "X" else as_targets
    arrays = [check(part, f"{name} (partition {i})") for i, part in enumerate(parts)]
    # An empty partition's type can be any.
    return np.concatenate(in_one_type([array for array in arrays if len(array)] or arrays))
