"""The estimators as ``cuml.dask.neighbors`` spells them. docs/from-cuml.md lists what differs."""

from __future__ import annotations

import importlib
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from mgknn.cluster.client import connect
from mgknn.compat.results import in_kind_of, squeezed
from mgknn.deadline import Deadline
from mgknn.estimators import classifier, nearest, regressor
from mgknn.index import pickling
from mgknn.index.request import ITSELF
from mgknn.inputs.lazy import header

__all__ = ["KNeighborsClassifier", "KNeighborsRegressor", "NearestNeighbors"]

_PASSED_ON = ("metric", "p", "metric_params", "algorithm", "device", "replicas", "timeout")


class NearestNeighbors:
    """Exact nearest-neighbour search, as ``cuml.dask.neighbors.NearestNeighbors``.

    Parameters
    ----------
    client : distributed.Client or scheduler address, optional
        By default the current client, or this process if there is none.
    n_neighbors : int, default=5
    batch_size, streams_per_handle, verbose
        Accepted as in cuML. They cannot change an exact answer, and have no effect.
    metric, p, metric_params, algorithm, device, replicas, timeout
        As for ``mgknn.NearestNeighbors``.

    Examples
    --------
    >>> from mgknn.compat.cuml import NearestNeighbors
    >>> NearestNeighbors(n_neighbors=2).fit([[0], [3], [7]]).kneighbors(return_distance=False)
    array([[0, 1],
           [1, 0],
           [2, 1]])
    """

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
        """`n_neighbors`, or the estimator's if it is None."""
        return next(k for k in (n_neighbors, self.n_neighbors, 5) if k is not None)

    def fit(self, X: Any) -> Self:
        """Index the rows of `X`."""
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

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, return_distance: bool = True
    ) -> Any:
        """Each query's float32 distances and int64 positions; frames, if `X` is a frame.

        With no `X`, each fitted row is a query and is among its own neighbours.
        """
        queries, k = ITSELF if X is None else X, self.get_neighbors(n_neighbors)
        distances, positions = self._fitted().kneighbors(queries, k)
        frame = self._frame if X is None else header(X)
        positions = in_kind_of(frame, positions)
        if not return_distance:
            return positions
        return in_kind_of(frame, distances.astype(np.float32)), positions

    def close(self) -> None:
        """Free the fitted index's memory and files. The estimator can be fitted again."""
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


class _Supervised(NearestNeighbors):
    def __init__(self, *, weights: Any = "uniform", **parameters: Any) -> None:
        super().__init__(**parameters)
        self.weights = weights

    def fit(self, X: Any, y: Any) -> Self:  # type: ignore[override]
        """Index the rows of `X` with their labels or targets."""
        return self._fit(X, squeezed(y), weights=self.weights)

    def _fitted(self) -> Any:
        model = super()._fitted()
        model.weights = self.weights
        return model

    def predict(self, X: Any, convert_dtype: bool = True) -> Any:
        """One value a query, or one a query and output. Any numeric `X` is taken as it is."""
        return in_kind_of(header(X), self._fitted().predict(X))

    def score(self, X: Any, y: Any, convert_dtype: bool = True) -> float:
        """The coefficient of determination, R², averaged over the outputs."""
        return float(self._fitted().score(X, squeezed(y)))


class KNeighborsClassifier(_Supervised):
    """As ``cuml.dask.neighbors.KNeighborsClassifier``.

    It takes the parameters of `NearestNeighbors`, and ``weights``.
    """

    _estimator = classifier.KNeighborsClassifier

    @property
    def classes_(self) -> Any:
        """The labels that the columns of `predict_proba` stand for."""
        if self._model is None:
            raise AttributeError("This model is not fitted yet, so it has no classes_.")
        return self._model.classes_

    def predict_proba(self, X: Any, convert_dtype: bool = True) -> Any:
        """Each class's float32 share of the vote. Many outputs give a tuple.

        As in cuML, one output gives an array even for a frame.
        """
        shares = self._fitted().predict_proba(X)
        if not self._model.outputs_2d_:
            return shares.astype(np.float32)
        return tuple(in_kind_of(header(X), each.astype(np.float32)) for each in shares)

    def score(self, X: Any, y: Any, convert_dtype: bool = True) -> float:
        """The share of labels predicted rightly. As in cuML, each output counts on its own."""
        return float(self._fitted()._score(_share_right, X, squeezed(y), None))


class KNeighborsRegressor(_Supervised):
    """As ``cuml.dask.neighbors.KNeighborsRegressor``.

    It takes the parameters of `NearestNeighbors`, and ``weights``.
    """

    _estimator = regressor.KNeighborsRegressor


def _share_right(y: Any, predicted: Any, sample_weight: None) -> Any:
    return classifier.matches(y, predicted).mean()
