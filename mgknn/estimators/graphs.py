"""The graph of a data set's own neighbours, in one call."""

from __future__ import annotations

from typing import Any

import numpy as np

from mgknn.docstrings import filled
from mgknn.estimators.base import NeighborsBase
from mgknn.estimators.nearest import NearestNeighbors
from mgknn.index.request import ITSELF
from mgknn.inputs.lazy import is_lazy

_PLACE = {"client": None, "device": "auto", "replicas": 2, "timeout": None}


@filled
def kneighbors_graph(
    X: Any,
    n_neighbors: int,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    client: Any = None,
    device: str = "auto",
    replicas: int = 2,
    timeout: float | None = None,
) -> Any:
    """Give each row's exact nearest rows, as ``sklearn.neighbors.kneighbors_graph`` does.

    Parameters
    ----------
    {graph data}
    n_neighbors : int
        How many neighbours each row gets.
    {graph parameters}

    Returns
    -------
    graph : SciPy CSR matrix of shape (n_samples, n_samples)
        Each row has its neighbours in order of distance, and keeps distances of zero. For a Dask
        collection it is a lazy Dask array of such matrices.

    Raises
    ------
    {fit errors}

    See Also
    --------
    radius_neighbors_graph : The graph of the rows within a radius.
    KNeighborsTransformer : The same as a step of a pipeline.

    Notes
    -----
    A graph that cannot fit in the free memory is a ``ValueError`` too.

    Examples
    --------
    >>> import mgknn
    >>> mgknn.kneighbors_graph([[0], [3], [1]], 1, mode="distance").toarray()
    array([[0., 0., 1.],
           [0., 0., 2.],
           [1., 0., 0.]])
    """
    return _graph("kneighbors_graph", n_neighbors, locals())


@filled
def radius_neighbors_graph(
    X: Any,
    radius: float,
    *,
    mode: str = "connectivity",
    metric: Any = "minkowski",
    p: float = 2,
    metric_params: dict[str, Any] | None = None,
    include_self: bool | str = False,
    n_jobs: int | None = None,
    client: Any = None,
    device: str = "auto",
    replicas: int = 2,
    timeout: float | None = None,
) -> Any:
    """Give the rows within a radius of each, as ``sklearn.neighbors.radius_neighbors_graph`` does.

    Parameters
    ----------
    {graph data}
    radius : float
        How far a neighbour may be. The boundary counts.
    {graph parameters}

    Returns
    -------
    graph : SciPy CSR matrix of shape (n_samples, n_samples)
        Each row has its neighbours in order of distance, and keeps distances of zero. For a Dask
        collection it is a lazy Dask array of such matrices.

    Raises
    ------
    {fit errors}

    See Also
    --------
    kneighbors_graph : The graph of a fixed number of rows.
    RadiusNeighborsTransformer : The same as a step of a pipeline.

    Notes
    -----
    A graph beyond the setting ``mgknn.result-size``, or a third of the free memory, is a
    ``ValueError`` too.

    Examples
    --------
    >>> import mgknn
    >>> mgknn.radius_neighbors_graph([[0], [3], [1]], 1.5, include_self=True).toarray()
    array([[1., 0., 1.],
           [0., 1., 0.],
           [1., 0., 1.]])
    """
    return _graph("radius_neighbors_graph", radius, locals())


def _graph(method: str, reach: float, arguments: dict[str, Any]) -> Any:
    if reach is None:
        raise TypeError(f"The second argument of {method} must be a number, not None.")
    parameters = dict(arguments)
    X, mode, include_self = (parameters.pop(name) for name in ("X", "mode", "include_self"))
    if not isinstance(include_self, bool | np.bool_) and include_self != "auto":
        raise ValueError(f"include_self must be True, False or 'auto', not {include_self!r}.")
    include_self = mode == "connectivity" if include_self == "auto" else include_self
    queries = ITSELF if include_self else None
    if isinstance(X, NeighborsBase):
        _check_agreement(X, method, parameters)
        return getattr(X, method)(queries, reach, mode)
    model = NearestNeighbors(**parameters).fit(X)
    try:
        return getattr(model, method)(queries, reach, mode)
    finally:
        # A lazy graph still needs the index, and frees it when it goes.
        if not is_lazy(X):
            model.close()


def _check_agreement(model: NeighborsBase, method: str, parameters: dict[str, Any]) -> None:
    if not hasattr(model, method):
        raise TypeError(f"A {type(model).__name__} has no {method}.")
    for name in ("metric", "p", "metric_params", *_PLACE):
        given, fitted = parameters[name], getattr(model, name)
        if name in _PLACE and given == _PLACE[name]:
            continue
        if given is not fitted and not _same(given, fitted):
            raise ValueError(
                f"Got {given} for {name}, while the estimator has {fitted} for the same parameter."
            )


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)
    return bool(a == b)
