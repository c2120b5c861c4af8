"""The methods that the classes of `mgknn.compat.cuml` share."""

from __future__ import annotations

import importlib
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from mgknn.cluster.client import connect
from mgknn.compat.results import in_kind_of, squeezed
from mgknn.deadline import Deadline
from mgknn.docstrings import filled
from mgknn.estimators import nearest
from mgknn.index import pickling
from mgknn.index.request import ITSELF
from mgknn.inputs.lazy import header

_PASSED_ON = ("metric", "p", "metric_params", "algorithm", "device", "replicas", "timeout")


class Searching:
    _estimator: ClassVar[Any] = nearest.NearestNeighbors
    _model: Any = None

    def __init__(
        self,
        *,
        client: Any = None,
        n_neighbors: int | None = 5,
        batch_size: int = 2_000_000,
        streams_per_handle: int = 0,
        verbose: int | bool = False,
        metric: str = "minkowski",
        p: float = 2,
        metric_params: dict[str, Any] | None = None,
        algorithm: str = "auto",
        device: str = "auto",
        replicas: int = 2,
        timeout: float | None = None,
    ) -> None:
        if not isinstance(batch_size, Integral) or batch_size < 1:
            raise ValueError(f"batch_size must be a positive integer, not {batch_size!r}.")
        self.client: Any = connect.resolve(client, Deadline(timeout), use_current=True)
        self.n_neighbors: int | None = n_neighbors
        self.batch_size, self.streams_per_handle = batch_size, streams_per_handle
        self.verbose, self.algorithm = verbose, algorithm
        self.metric, self.p, self.metric_params = metric, p, metric_params
        self.device, self.replicas, self.timeout = device, replicas, timeout

    def get_neighbors(self, n_neighbors: int | None) -> int:
        """Give the number of neighbours that a call would use.

        Parameters
        ----------
        n_neighbors : int or None
            What the call asks for.

        Returns
        -------
        int
            `n_neighbors`; if that is None, the estimator's; if that is too, 5.

        Examples
        --------
        >>> from mgknn.compat.cuml import NearestNeighbors
        >>> NearestNeighbors(n_neighbors=3).get_neighbors(None)
        3
        """
        return next(k for k in (n_neighbors, self.n_neighbors, 5) if k is not None)

    @filled
    def fit(self, X: Any) -> Self:
        """Index the rows of `X`.

        Parameters
        ----------
        {rows}

        Returns
        -------
        {self}

        Raises
        ------
        {fit errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import NearestNeighbors
        >>> NearestNeighbors().fit([[0, 0], [3, 4]]).n_cols
        2
        """
        return self._fit(X, None)

    def _fit(self, X: Any, y: Any, **more: Any) -> Self:
        parameters = {name: getattr(self, name) for name in _PASSED_ON}
        model = self._estimator(
            n_neighbors=self.get_neighbors(None), client=self.client, **parameters, **more
        )
        self._model, self.n_cols = model.fit(X, y), model.n_features_in_
        # No rows of the fitted frame, to give its kind to the results of kneighbors().
        self._frame = header(X).iloc[:0].copy() if hasattr(header(X), "iloc") else None
        return self

    def _fitted(self) -> Any:
        if self._model is None:
            raise ValueError("This model is not fitted yet. Call fit() first.")
        # Follow an attribute that was changed after the fit.
        self._model.n_neighbors = self.get_neighbors(None)
        return self._model

    @filled
    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Find each query's nearest fitted rows.

        Parameters
        ----------
        X : array, frame or Dask collection of shape (n_queries, n_features), optional
            By default each fitted row is a query and, as in cuML, is among its own neighbours.
        n_neighbors : int, optional
            How many neighbours, k, each query gets. By default, the estimator's.
        {return_distance}

        Returns
        -------
        distances : float32 array or frame of shape (n_queries, k)
            Nearest first. They are rounded after the neighbours have been found in float64.
        positions : int64 array or frame of shape (n_queries, k)
            Which fitted rows they are. Frames give frames, and Dask collections lazy ones.

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [1], [5]]).kneighbors([[4]], 2)
        (array([[1., 3.]], dtype=float32), array([[2, 1]]))
        """
        queries, k = ITSELF if X is None else X, self.get_neighbors(n_neighbors)
        distances, positions = self._fitted().kneighbors(queries, k)
        frame = self._frame if X is None else header(X)
        positions = in_kind_of(frame, positions)
        if not return_distance:
            return positions
        return in_kind_of(frame, distances.astype(np.float32)), positions

    def close(self) -> None:
        """Free the fitted rows' memory and files, as leaving a ``with`` block does.

        The estimator can be fitted again.

        Examples
        --------
        >>> from mgknn.compat.cuml import NearestNeighbors
        >>> NearestNeighbors().fit([[0], [1]]).close()
        """
        if self._model is not None:
            self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the rows, and loads with no cluster."""
        state = {**vars(self), "client": None}
        if (frame := state.get("_frame")) is not None:
            state["_frame"] = "cudf" if type(frame).__module__.startswith("cudf") else "pandas"
        return pickling.versioned(state)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(pickling.checked(state))
        if isinstance(library := state.get("_frame"), str):
            self._frame = importlib.import_module(library).DataFrame()


class Supervised(Searching):
    def __init__(self, *, weights: Any = "uniform", **parameters: Any) -> None:
        super().__init__(**parameters)
        self.weights = weights

    @filled
    def fit(self, X: Any, y: Any) -> Self:  # type: ignore[override]
        """Index the rows of `X` with their labels or targets.

        Parameters
        ----------
        {rows}
        y : array, frame or Dask collection of shape (n_samples,) or (n_samples, n_outputs)
            Matched to `X` by position. One column is taken as a vector.

        Returns
        -------
        {self}

        Raises
        ------
        {fit errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import KNeighborsRegressor
        >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.n_cols
        1
        """
        return self._fit(X, squeezed(y), weights=self.weights)

    def _fitted(self) -> Any:
        model = super()._fitted()
        model.weights = self.weights
        return model

    @filled
    def predict(self, X: Any, convert_dtype: bool = True) -> Any:
        """Predict each query's class by its neighbours' vote, or its target by their mean.

        Parameters
        ----------
        {queries}
        {convert_dtype}

        Returns
        -------
        array, series or frame of shape (n_queries,) or (n_queries, n_outputs)
            Frames give a series or a frame, and Dask collections lazy ones.

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import KNeighborsRegressor
        >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.predict([[1.5]])
        array([0.5])
        """
        return in_kind_of(header(X), self._fitted().predict(X))

    @filled
    def score(self, X: Any, y: Any, convert_dtype: bool = True) -> float:
        """Give the coefficient of determination, R², averaged over the outputs.

        Parameters
        ----------
        {queries}
        y : array, frame or Dask collection of shape (n_queries,) or (n_queries, n_outputs)
            The true targets.
        {convert_dtype}

        Returns
        -------
        float
            1 at best.

        Raises
        ------
        {query errors}

        Examples
        --------
        >>> from mgknn.compat.cuml import KNeighborsRegressor
        >>> model = KNeighborsRegressor(n_neighbors=2).fit([[0], [1], [2], [3]], [0, 0, 1, 1])
        >>> model.score([[0], [3]], [0, 1])
        1.0
        """
        return float(self._fitted().score(X, squeezed(y)))
