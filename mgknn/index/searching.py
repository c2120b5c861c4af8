"""From a call's arguments to a request, and from the kind of its queries to where it runs."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import FEW_VALUES, Array, on_gpu
from mgknn.arrow import ID
from mgknn.deadline import Deadline
from mgknn.filters import where as filters
from mgknn.filters.tree import Filter
from mgknn.index import lazy, memory, self_join
from mgknn.index.base import IndexBase, checked_count
from mgknn.index.filtered import FilteredRows, id_type, masked
from mgknn.index.local import LocalShards, compute_beside
from mgknn.index.local_rows import LocalRows
from mgknn.index.outputs import Output, Ragged
from mgknn.index.own_rows import targets_of
from mgknn.index.precomputed import DistancesRequest, PrecomputedRows
from mgknn.index.radius import Radius
from mgknn.index.request import ITSELF, Request
from mgknn.index.shards import Rows, Shards
from mgknn.inputs import tables
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.lazy import header, is_lazy, lazy_matrix
from mgknn.inputs.matrices import check_has_rows
from mgknn.inputs.sparse import gpu_model
from mgknn.progress import Progress
from mgknn.search import driver
from mgknn.search.coded import is_coded
from mgknn.search.given import Given
from mgknn.search.hits import Hits
from mgknn.search.metrics import INCOMPARABLE, PRECOMPUTED
from mgknn.search.neighbors import Neighbors

#: Most queries of a search that does not have its version kept for it from the start.
_BRIEF = 4096
#: A metric's `shown`.
_Shown = Callable[[Array], Array]


class SearchingMixin(IndexBase):
    def _rows(self, where: Any = None, with_ids: bool = False) -> Rows:
        """Of the version that this copy stands for, or of an index that takes no writes."""
        if self._metric.name == PRECOMPUTED:
            return self._precomputed(where, with_ids)
        if (snapshot := self._fixed) is None:
            return self._open().rows
        if where is None and not (with_ids or self._pads) and snapshot.plain is not None:
            plain: Rows = snapshot.plain
            return plain
        return FilteredRows(snapshot, self._described, self._filter(where), with_ids)

    def _precomputed(self, where: Any, with_ids: bool) -> Rows:
        if where is not None or with_ids:
            raise ValueError("An index of precomputed distances has no filters or ids.")
        built = self._built
        payload = {TARGET: targets_of(self, self._timeout)} if built.targets else {}
        return PrecomputedRows(self._open().rows, built.width, Given(built.n_rows, payload))

    @property
    def _query_width(self) -> int:
        return self._built.n_rows if self._metric.name == PRECOMPUTED else self._width

    def _filter(self, where: Any) -> Filter | None:
        summary = self._summary
        return filters.parse(where, summary.schema, summary.n_positions)

    def _outlasts(self, X: Any) -> bool:
        """Whether a search of `X` is likely to last longer than a version is kept unasked."""
        shape = getattr(X, "shape", ())
        return X is None or is_lazy(X) or (isinstance(shape, tuple) and shape[:1] > (_BRIEF,))

    def _checked_radius(self, radius: object) -> Radius:
        reach = Radius.resolve(radius, self._metric.name == "inner_product", self._described)
        if self._metric.takes_gaps:  # Rows that cannot be compared are within no radius.
            return replace(reach, bounds=np.minimum(reach.bounds, np.nextafter(INCOMPARABLE, 0)))
        return reach

    def _checked_k(self, k: object, name: str, X: Any, where: Any = None) -> int:
        count, n_rows = checked_count(k, name), self._described.n_rows
        if count + (X is None) > n_rows and where is None and not self._pads:
            raise ValueError(
                f"Expected {name} {'<' if X is None else '<='} n_samples_fit, but {name} = "
                f"{count}, n_samples_fit = {n_rows}: there are not that many rows to find."
            )
        return count

    def _neighbors(
        self,
        X: Any,
        k: int,
        timeout: float | None,
        asker: str,
        where: Any = None,
        with_ids: bool = False,
    ) -> tuple[Any, ...]:
        finish = partial(result_columns, self._metric.shown, with_ids)
        outputs = [Output((k,), np.float64), Output((k,), np.int64)]
        if with_ids:
            text = (dtype := id_type(self._described)).kind == "O"
            outputs.append(Output((k,), dtype, sys.getsizeof("") if text else 0))
        found = self._search(X, k, finish, outputs, timeout, asker, self._rows(where, with_ids))
        if not with_ids or text or (where is None and not self._pads):
            return tuple(found)
        if not is_lazy(ids := found[2]):
            return *found[:2], masked(ids, found[1])
        meta = np.ma.masked_array(np.empty((0, 0), dtype))
        return *found[:2], ids.map_blocks(masked, found[1], dtype=dtype, meta=meta)

    def _within(
        self,
        X: Any,
        radius: Radius,
        timeout: float | None,
        asker: str,
        where: Any = None,
        with_ids: bool = False,
    ) -> tuple[Any, ...]:
        finish = partial(_ragged, self._metric.shown, with_ids)
        outputs, rows = [Ragged()] * (2 + with_ids), self._rows(where, with_ids)
        return tuple(self._search(X, radius, finish, outputs, timeout, asker, rows))

    def _search(
        self,
        X: Any,
        reach: int | Radius,
        finish: Callable[[Any], Sequence[Any]],
        outputs: Sequence[Output],
        timeout: float | None,
        asker: str,
        rows: Rows | None = None,
    ) -> Sequence[Any]:
        """``finish(neighbours)`` for the queries, in their kind."""
        rows, given = rows or self._rows(), self._metric.name == PRECOMPUTED
        gaps, sparse = self._metric.takes_gaps, self._built.sparse
        coded = is_coded(self._built.dtype)
        late = (
            isinstance(reach, int)
            and not (given or gaps or sparse or coded or self._metric.packed)
            and _checks_on_the_way(self._open(), rows, X)
        )
        sizes = self._query_width, memory.hit_bytes(self._built)
        kind = DistancesRequest if given else Request
        request = kind(
            reach, finish, outputs, *sizes, timeout, asker, late, gaps, self._metric, sparse, coded
        )
        return self._answer(request, rows, X)

    def _answer(self, request: Request, rows: Rows, X: Any) -> Sequence[Any]:
        if X is None or X is ITSELF:
            return self._search_itself(request, rows, leave_out=X is None)
        self._check_names(X)
        if is_lazy(X):
            X = lazy_matrix(X)
            if not np.isnan(X.shape[1]):
                request.check_width(X.shape[1])
            request.check_count(np.nan)
            return lazy.answer(request, rows, X)
        X, model = request.matrix(X), gpu_model(X)
        check_has_rows(X.shape, "X")
        request.check_count(len(X))
        with self._searching(request.timeout) as progress:
            return request.answer(rows, X, progress, model=model)

    def _searching(self, timeout: float | None) -> AbstractContextManager[Progress]:
        """An estimator has a timeout of its own."""
        return self._call("mgknn search") if self._fixed else Progress(timeout, "mgknn search")

    def _check_names(self, X: Any) -> None:
        if self._columns is not None:
            tables.check_names(self._columns, tables.column_names(header(X)), self._width)

    def _search_itself(self, request: Request, rows: Rows, leave_out: bool) -> Sequence[Any]:
        shards, described = self._open(), self._built
        if self._pads:  # There is a result for each position.
            count, step = self._summary.n_positions, min(max(2**14, *described.sizes), 2**20)
            sizes = tuple(min(step, count - start) for start in range(0, count, step))
            described = replace(described, sizes=sizes or (0,))
        # A pickle may have moved to a machine with no GPU.
        to_gpu = self._on_gpu and driver.gpu_count()
        model = importlib.import_module("cupy" if to_gpu else "numpy").empty((0, 0))
        request.check_count(described.n_rows)
        if self._lazy:
            return lazy.answer_self_join(request, rows, described.sizes, leave_out, model)
        with self._searching(request.timeout) as progress:
            if isinstance(shards, LocalShards) or isinstance(request.reach, int):
                parts = request.self_join_parts(
                    rows, 0, described.n_rows, leave_out, model, progress
                )
            else:
                parts = self_join.within(request, shards, rows, described, leave_out, progress)
        return request.assemble(parts, model)

    def _compute(self, parts: list[Any], sources: list[Any], deadline: Deadline) -> list[Any]:
        """Delayed parts of the user's collections, or of results from them."""
        if isinstance(shards := self._open(), LocalShards):
            return compute_beside(parts, sources, deadline)
        return shards.compute(parts, deadline)


def _checks_on_the_way(shards: Shards, rows: Rows, X: Any) -> bool:
    """Whether the search can show the queries finite, so that it need not wait for a check."""
    if isinstance(shards, LocalShards):
        # The screens pass only finite queries.
        return on_gpu(X) and X.size <= FEW_VALUES and isinstance(rows, LocalRows) and rows.on_gpu
    return type(X) is np.ndarray and X.dtype.kind == "f"


def result_columns(shown: _Shown, with_ids: bool, found: Neighbors | Hits) -> list[Array]:
    """Distances, positions and perhaps ids."""
    named = [found.payload[ID]] if with_ids else []
    return [shown(found.keys), found.positions, *named]


def _ragged(shown: _Shown, with_ids: bool, hits: Hits) -> list[tuple[Array, Array]]:
    return [(column, hits.counts) for column in result_columns(shown, with_ids, hits)]
