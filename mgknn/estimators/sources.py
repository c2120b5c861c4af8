"""What an estimator is fitted on: rows, precomputed distances, or another estimator's rows."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from mgknn.cluster.client import connect, fit
from mgknn.deadline import Deadline
from mgknn.estimators.metrics import is_precomputed
from mgknn.estimators.saving import SavingEstimator
from mgknn.index import Index
from mgknn.index.local import compute_here
from mgknn.index.own_rows import rows_of
from mgknn.inputs import distances, tables
from mgknn.inputs.lazy import header, is_lazy
from mgknn.inputs.tensors import in_gpu_memory
from mgknn.search.metrics import PRECOMPUTED, Metric


@dataclass(frozen=True)
class Source:
    rows: Any
    client: Any
    # What the user's own input was like.
    lazy: bool
    columns: list[Any] | None
    on_gpu: bool
    #: Whether the rows are an index's, whose gaps are NaN however they were marked.
    has_gaps: bool = False


def of(X: Any, metric: Metric, client: Any, timeout: float | None) -> Source:
    if isinstance(X, SavingEstimator):
        check_is_fitted(X, "index_")
        # An attached estimator's rows and their description must be of one edition.
        index = X._snapshot().index_ if hasattr(X, "_snapshot") else X.index_
        _check_alike(X, index._metric.name == PRECOMPUTED, metric)
        return of_index(index, client, timeout)
    if isinstance(X, BaseEstimator) and hasattr(X, "effective_metric_") and hasattr(X, "_fit_X"):
        _check_alike(X, is_precomputed(X.effective_metric_), metric)
        X = X._fit_X
    elif hasattr(X, "query_radius") and hasattr(X, "get_arrays"):  # A KDTree or a BallTree.
        _check_alike(X, False, metric)
        X = X.get_arrays()[0]
    lazy, meta = is_lazy(X), header(X)
    source = Source(X, client, lazy, tables.column_names(meta), in_gpu_memory(meta))
    if metric.name != PRECOMPUTED:
        return source
    client = connect.resolve(client, deadline := Deadline(timeout), use_current=lazy)
    compute = partial(fit.compute, client) if client else compute_here
    rows = distances.as_fitted(X, partial(compute, deadline=deadline))
    return replace(source, rows=rows, client=client)


def of_index(index: Index, client: Any, timeout: float | None) -> Source:
    """With no `client`, rows that came from a Dask collection stay on their cluster."""
    if is_lazy(rows := rows_of(index, timeout)) and client is None:
        client = getattr(index._shards, "client", None)
    return Source(
        rows, client, index._lazy, index._columns, index._on_gpu, index._metric.takes_gaps
    )


def _check_alike(estimator: Any, precomputed: bool, metric: Metric) -> None:
    if precomputed != (metric.name == PRECOMPUTED):
        raise ValueError(
            f"X is a {type(estimator).__name__} that holds {'distances' if precomputed else 'rows'}"
            ", so metric='precomputed' must be set on both estimators or on neither."
        )
