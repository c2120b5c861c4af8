"""From an estimator's arguments to its metric."""

from __future__ import annotations

import warnings
from typing import Any

import numpy as np

from mgknn.search.functions import Function, is_function
from mgknn.search.metrics import CALLABLE, PRECOMPUTED, SPARSE, Metric, check_parameters


def resolve(given: Any, p: float | None, parameters: dict[str, Any] | None) -> Metric:
    parameters = dict(parameters or {})
    if "p" in parameters and p is not None and not callable(given):
        warnings.warn(
            "Parameter p is found in metric_params. The corresponding parameter from __init__ "
            "is ignored.",
            SyntaxWarning,
            stacklevel=5,
        )
    if is_function(given):
        check_parameters(given, parameters, parameters.keys() if callable(given) else ())
        return Metric(CALLABLE, function=Function(given, parameters))
    if is_precomputed(given):
        check_parameters(given, parameters, ())
        return Metric(PRECOMPUTED)
    metric = Metric.resolve(given, p, parameters)
    if 0 < metric.p < 1:
        warnings.warn(
            "Mind that for 0 < p < 1, Minkowski metrics are not distance metrics.", stacklevel=5
        )
    if metric.name == "inner_product":
        raise ValueError(
            "The metric 'inner_product' is not a distance, so the estimators do not take it. "
            "Use mgknn.Index.build(X, metric='inner_product')."
        )
    return metric


def is_precomputed(given: Any) -> bool:
    return isinstance(given, str) and given == PRECOMPUTED


def takes_sparse(given: Any, p: float | None, parameters: dict[str, Any] | None) -> bool:
    try:
        return Metric.resolve(given, p, parameters).name in SPARSE
    except (TypeError, ValueError):
        return False


def effective(given: Any, parameters: dict[str, Any] | None, metric: Metric) -> tuple[Any, Any]:
    """``effective_metric_`` and ``effective_metric_params_``."""
    name = metric.name if given == "minkowski" else given
    if given not in ("minkowski", "p"):
        return name, {key: value for key, value in (parameters or {}).items() if value is not None}
    weights = np.array(metric.weights) if metric.weights else None
    return name, {"p": metric.p, "w": weights} if metric.p else {}
