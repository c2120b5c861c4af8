"""Exact k-nearest-neighbour search across many GPUs, on Dask.

`Index` searches by count or by radius. `NearestNeighbors`, `KNeighborsClassifier` and the other
estimators stand in for those of ``sklearn.neighbors``, and `mgknn.compat.cuml` for cuML's. All run
in this process, or on the workers of a ``client`` such as `local_cluster` gives. `load` opens a
saved index, and `attach` one that a cluster serves.

Those, and the other names in ``__all__``, are the public interface. Other submodules are private.

Examples
--------
>>> import mgknn
>>> mgknn.Index.build([[0, 0], [3, 4], [6, 8]]).search([[6, 8]], k=2)
(array([[0., 5.]]), array([[2, 1]]))
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from mgknn import settings as settings
from mgknn.errors import ClusterError, DataLostError, DeadlineError, WorkerCrashError

if TYPE_CHECKING:
    from mgknn.cluster.client.launch import local_cluster
    from mgknn.estimators.classifier import KNeighborsClassifier, RadiusNeighborsClassifier
    from mgknn.estimators.graphs import kneighbors_graph, radius_neighbors_graph
    from mgknn.estimators.imputer import KNNImputer
    from mgknn.estimators.nearest import NearestNeighbors
    from mgknn.estimators.outliers import LocalOutlierFactor
    from mgknn.estimators.regressor import KNeighborsRegressor, RadiusNeighborsRegressor
    from mgknn.estimators.transformers import KNeighborsTransformer, RadiusNeighborsTransformer
    from mgknn.index import Index
    from mgknn.index.loading import load
    from mgknn.index.publishing import attach, published, unpublish
    from mgknn.tracing import trace

__version__ = "0.1.0"
__all__ = [
    "ClusterError",
    "DataLostError",
    "DeadlineError",
    "Index",
    "KNNImputer",
    "KNeighborsClassifier",
    "KNeighborsRegressor",
    "KNeighborsTransformer",
    "LocalOutlierFactor",
    "NearestNeighbors",
    "RadiusNeighborsClassifier",
    "RadiusNeighborsRegressor",
    "RadiusNeighborsTransformer",
    "WorkerCrashError",
    "attach",
    "kneighbors_graph",
    "load",
    "local_cluster",
    "published",
    "radius_neighbors_graph",
    "trace",
    "unpublish",
]

# Loaded on first use, so that a restarted worker is back without importing scikit-learn.
_HOMES = {
    "Index": "index",
    "KNNImputer": "estimators.imputer",
    "KNeighborsClassifier": "estimators.classifier",
    "KNeighborsRegressor": "estimators.regressor",
    "LocalOutlierFactor": "estimators.outliers",
    "NearestNeighbors": "estimators.nearest",
    "KNeighborsTransformer": "estimators.transformers",
    "RadiusNeighborsTransformer": "estimators.transformers",
    "RadiusNeighborsClassifier": "estimators.classifier",
    "RadiusNeighborsRegressor": "estimators.regressor",
    "kneighbors_graph": "estimators.graphs",
    "radius_neighbors_graph": "estimators.graphs",
    "local_cluster": "cluster.client.launch",
    "attach": "index.publishing",
    "load": "index.loading",
    "published": "index.publishing",
    "unpublish": "index.publishing",
    "trace": "tracing",
}


def __getattr__(name: str) -> Any:
    """Pickles call this to find their class, so it must stay."""
    if name not in _HOMES:
        raise AttributeError(f"module 'mgknn' has no attribute {name!r}")
    return getattr(importlib.import_module(f"mgknn.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
