"""What the classifier and the regressor share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from sklearn.base import MultiOutputMixin
from sklearn.utils._param_validation import StrOptions

from mgknn.arrays import to_host
from mgknn.deadline import Deadline
from mgknn.estimators.base import NeighborsBase
from mgknn.estimators.voting import Weights
from mgknn.inputs.partitions import is_lazy


class SupervisedBase(MultiOutputMixin, NeighborsBase):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **NeighborsBase._parameter_constraints,
        "weights": [StrOptions({"uniform", "distance"}), callable, None],
    }

    weights: Weights

    def __init__(
        self,
        n_neighbors: int = 5,
        *,
        weights: Weights = "uniform",
        algorithm: str = "auto",
        leaf_size: int = 30,
        p: float = 2,
        metric: str = "minkowski",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def _score(self, measure: Callable[..., Any], predicted: Any, y: Any, weight: Any) -> float:
        """Only predictions and targets come to this process, and all from one computation."""
        values = [predicted, y, weight]
        lazy = [value for value in values if is_lazy(value)]
        done = iter(self.index_._open().compute(lazy, Deadline(self.timeout)) if lazy else ())
        predicted, y, weight = (to_host(next(done) if is_lazy(v) else v) for v in values)
        return float(measure(y, predicted, sample_weight=weight))
