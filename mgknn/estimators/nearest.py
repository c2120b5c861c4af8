"""Unsupervised search."""

from __future__ import annotations

from typing import Any, Self

from mgknn.docstrings import filled
from mgknn.estimators.searching import NearestSearch, RadiusSearch


@filled
class NearestNeighbors(NearestSearch, RadiusSearch):
    """Exact search for the nearest rows, or for the rows within a radius.

    It has the interface of ``sklearn.neighbors.NearestNeighbors``,
    and runs on a GPU or on a Dask cluster of them.

    Parameters
    ----------
    n_neighbors : int, default=5
        How many neighbours a query gets, unless a call says otherwise.
    {radius}
    {estimator parameters}

    Attributes
    ----------
    {fitted attributes}

    See Also
    --------
    Index : The same searches, also by inner product and with ids.
    KNeighborsTransformer : The neighbours' graph, as a step of a pipeline.
    KNeighborsClassifier, KNeighborsRegressor : Predictions from the neighbours.

    Notes
    -----
    {estimator notes}

    Examples
    --------
    >>> import mgknn
    >>> model = mgknn.NearestNeighbors(n_neighbors=1).fit([[0], [0], [5], [7]])
    >>> model.kneighbors([[5.5]])
    (array([[0.5]]), array([[2]]))

    With no queries, each fitted row gets its nearest other row.

    >>> model.kneighbors(return_distance=False).ravel()
    array([1, 0, 3, 2])
    """

    def __init__(
        self,
        *,
        n_neighbors: int = 5,
        radius: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 30,
        metric: Any = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        client: Any = None,
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        self._keep_parameters(locals())

    @filled
    def fit(self, X: Any, y: Any = None) -> Self:
        """Index the rows of `X`.

        Parameters
        ----------
        {rows or estimator}
        {unused y}

        Returns
        -------
        {self}

        Raises
        ------
        {fit errors}

        Examples
        --------
        >>> import mgknn
        >>> mgknn.NearestNeighbors().fit([[0, 0], [3, 4], [6, 8]]).n_samples_fit_
        3
        """
        return self._fit(X)
