"""From a call's arguments to a request, and from the kind of its queries to where it runs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import FEW_VALUES, Array, on_gpu
from mgknn.deadline import Deadline
from mgknn.index import lazy, memory, self_join
from mgknn.index.base import IndexBase, checked_count
from mgknn.index.local import LocalShards, compute_beside
from mgknn.index.outputs import Output, Ragged
from mgknn.index.radius import Radius
from mgknn.index.request import ITSELF, Request
from mgknn.index.shards import Rows
from mgknn.inputs import tables
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.lazy import header, is_lazy, lazy_matrix
from mgknn.inputs.matrices import as_matrix, check_has_rows
from mgknn.progress import Progress
from mgknn.search import driver
from mgknn.search.hits import Hits
from mgknn.search.neighbors import Neighbors
from mgknn.storage.ids import Ids


class SearchingMixin(IndexBase):
    def _ids(self) -> Ids:
        if not isinstance(ids := self._described.targets, Ids):
            raise ValueError(
                "return_ids is set, but this index has no ids. Make one that has with "
                "mgknn build --id-column."
            )
        return ids

    def _checked_radius(self, radius: object) -> Radius:
        return Radius.resolve(radius, self._metric.name == "inner_product", self._described)

    def _checked_k(self, k: object, name: str, X: Any) -> int:
        count, n_rows = checked_count(k, name), self._described.n_rows
        if count + (X is None) > n_rows:
            raise ValueError(
                f"Expected {name} {'<' if X is None else '<='} n_samples_fit, but {name} = "
                f"{count}, n_samples_fit = {n_rows}: there are not that many rows to find."
            )
        return count

    def _neighbors(
        self, X: Any, k: int, timeout: float | None, asker: str, ids: Ids | None = None
    ) -> tuple[Any, ...]:
        finish = partial(result_columns, self._metric.name == "inner_product", ids)
        outputs = [Output((k,), np.float64), Output((k,), np.int64)]
        if ids:
            text = ids.decoded_type.kind == "O"
            outputs.append(Output((k,), ids.decoded_type, sys.getsizeof("") if text else 0))
        return tuple(self._search(X, k, finish, outputs, timeout, asker))

    def _within(
        self, X: Any, radius: Radius, timeout: float | None, asker: str, ids: Ids | None = None
    ) -> tuple[Any, ...]:
        finish = partial(_ragged, self._metric.name == "inner_product", ids)
        return tuple(
            self._search(X, radius, finish, [Ragged()] * (3 if ids else 2), timeout, asker)
        )

    def _search(
        self,
        X: Any,
        reach: int | Radius,
        finish: Callable[[Any], Sequence[Any]],
        outputs: Sequence[Output],
        timeout: float | None,
        asker: str,
    ) -> Sequence[Any]:
        """``finish(neighbours)`` for the queries, in their kind."""
        rows = self._open().rows
        late = isinstance(reach, int) and _checks_on_the_way(rows, X)
        width, hit_bytes = self._described.width, memory.hit_bytes(self._described)
        request = Request(reach, finish, outputs, width, hit_bytes, timeout, asker, late)
        if X is None or X is ITSELF:
            return self._search_itself(request, leave_out=X is None)
        if self._columns is not None:
            tables.check_names(self._columns, tables.column_names(header(X)), self._described.width)
        if is_lazy(X):
            X = lazy_matrix(X)
            if not np.isnan(X.shape[1]):
                request.check_width(X.shape[1])
            request.check_count(np.nan)
            return lazy.answer(request, rows, X)
        X = as_matrix(X, finite=not late)
        check_has_rows(X.shape, "X")
        request.check_count(len(X))
        with Progress(timeout, "mgknn search") as progress:
            return request.answer(rows, X, progress)

    def _search_itself(self, request: Request, leave_out: bool) -> Sequence[Any]:
        shards, described = self._open(), self._described
        # A pickle may have moved to a machine with no GPU.
        to_gpu = self._on_gpu and driver.gpu_count()
        model = importlib.import_module("cupy" if to_gpu else "numpy").empty((0, 0))
        request.check_count(described.n_rows)
        if self._lazy:
            return lazy.answer_self_join(request, shards.rows, described.sizes, leave_out, model)
        with Progress(request.timeout, "mgknn search") as progress:
            if isinstance(shards, LocalShards) or isinstance(request.reach, int):
                parts = request.self_join_parts(
                    shards.rows, 0, described.n_rows, leave_out, model, progress
                )
            else:
                parts = self_join.within(request, shards, described, leave_out, progress)
        return request.assemble(parts, model)

    def _compute(self, parts: list[Any], sources: list[Any], deadline: Deadline) -> list[Any]:
        """Delayed parts of the user's collections, or of results from them."""
        if isinstance(shards := self._open(), LocalShards):
            return compute_beside(parts, sources, deadline)
        return shards.compute(parts, deadline)


def _checks_on_the_way(rows: Rows, X: Any) -> bool:
    """Whether the search can show the queries finite, so that it need not wait for a check."""
    if isinstance(rows, LocalShards):
        # The screens pass only finite queries.
        return on_gpu(X) and X.size <= FEW_VALUES and rows.on_gpu
    return type(X) is np.ndarray and X.dtype.kind == "f"


def result_columns(negated: bool, ids: Ids | None, found: Neighbors | Hits) -> list[Array]:
    """Distances, positions and perhaps ids."""
    named = [ids.decode(found.payload[TARGET])] if ids else []
    return [-found.keys if negated else found.keys, found.positions, *named]


def _ragged(negated: bool, ids: Ids | None, hits: Hits) -> list[tuple[Array, Array]]:
    return [(column, hits.counts) for column in result_columns(negated, ids, hits)]
