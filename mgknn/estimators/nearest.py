"""Unsupervised search."""

from __future__ import annotations

from typing import Any, Self

from mgknn.estimators.searching import NearestSearch, RadiusSearch


class NearestNeighbors(NearestSearch, RadiusSearch):
    """Exact nearest-neighbour search, as ``sklearn.neighbors.NearestNeighbors``.

    Parameters
    ----------
    n_neighbors : int, default=5
    radius : float, default=1.0
    {shared parameters}

    Examples
    --------
    >>> import mgknn
    >>> nn = mgknn.NearestNeighbors(n_neighbors=1).fit([[0], [0], [5], [7]])
    >>> nn.kneighbors(return_distance=False).ravel()
    array([1, 0, 3, 2])
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of `X`. `y` is ignored."""
        return self._fit(X)
