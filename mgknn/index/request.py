"""One request, and its answer for queries that are in memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np

from mgknn.arrays import Array, all_finite, beside, on_gpu, to_host
from mgknn.arrow import ID, POSITION
from mgknn.index import memory
from mgknn.index.outputs import Output, filled
from mgknn.index.radius import Radius
from mgknn.index.shards import Rows
from mgknn.inputs import bits
from mgknn.inputs.matrices import as_matrix, check_finite
from mgknn.inputs.sparse import is_sparse_matrix
from mgknn.progress import Progress
from mgknn.search.hits import Hits
from mgknn.search.metrics import Metric
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest
from mgknn.search.sparse_rows import in_form, is_sparse

#: In place of X: the index's own rows, each among its own neighbours. None leaves each one out.
ITSELF = object()

#: Most bytes of sparse queries that are dense at a time, for an index of dense rows.
DENSE_BYTES = 2**25

#: For each batch of queries, one part of each output.
Parts: TypeAlias = list[Sequence[Any]]


class BadRows(Exception):
    """From `finish`: a message with ``{rows}`` and ``{name}`` in it, and its rows in the batch."""


@dataclass(frozen=True)
class Request:
    #: How many neighbours, or how far.
    reach: int | Radius
    #: Turns a batch's `Neighbors`, or `Hits`, into its parts of the `outputs`.
    finish: Callable[[Any], Sequence[Any]]
    outputs: Sequence[Output]
    width: int
    #: What one neighbour takes before `finish`.
    hit_bytes: int
    timeout: float | None
    #: What the user called: an estimator's name, or "Index".
    asker: str
    #: Whether the queries have yet to be shown finite.
    unchecked: bool = False
    #: Whether they may hold NaN.
    gaps: bool = False
    #: The index's, and whether its rows are sparse. Queries are put in the form of the rows.
    metric: Metric | None = None
    sparse: bool = False
    #: Whether the rows are 64-bit integers, so that such queries stay so.
    integers: bool = False

    def check_width(self, width: int, name: str = "X") -> None:
        if width != self.width:
            raise ValueError(
                f"{name} has {width} features, but {self.asker} is expecting {self.width} "
                "features as input."
            )

    def matrix(self, data: Any, name: str = "X") -> Array:
        """Queries in memory, as `answer` takes them."""
        if self.metric and (is_sparse(data) or is_sparse_matrix(data)):
            self.metric.check_sparse(name)
        queries = as_matrix(
            data, name, finite=not self.unchecked, gaps=self.gaps, integers=self.integers
        )
        if len(queries):
            self.check_width(queries.shape[1], name)
        return bits.as_queries(queries, self.metric, name) if self.metric else queries

    def check_count(self, n_queries: float) -> None:
        """Of radii, if each query has its own. `n_queries` is NaN for lazy queries."""
        radii = self.reach.bounds if isinstance(self.reach, Radius) else None
        if isinstance(radii, np.ndarray) and len(radii) != n_queries:
            raise ValueError(
                f"radius has {len(radii)} values, but must be one number, or one for each query in "
                f"memory; X {'is lazy' if np.isnan(n_queries) else f'has {n_queries} rows'}."
            )

    def check_size(self, n_queries: int, model: Array) -> None:
        """Of the result. The hits within a radius are counted as they come."""
        k = 0 if isinstance(self.reach, Radius) else self.reach
        if not memory.is_tiny(n_queries, k):
            memory.check_result(self.outputs, n_queries, k, model)

    @property
    def keeps_hits(self) -> bool:
        """Whether the answer's size is only known once it has been found."""
        return isinstance(self.reach, Radius) and any(out.holds_hits for out in self.outputs)

    def assemble(self, parts: Parts, model: Array) -> list[Any]:
        return [out.assemble([p[i] for p in parts], model) for i, out in enumerate(self.outputs)]

    def answer(
        self, rows: Rows, queries: Array, progress: Progress, name: str = "X", model: Array = None
    ) -> list[Any]:
        """For a checked `matrix`. The answer goes where `model` is, or else the queries."""
        model = queries if model is None else model
        if not len(queries):
            return self.assemble([], model)
        self.check_size(len(queries), model)
        queries = in_form(queries, True) if self.sparse else queries
        refuse = partial(check_finite, queries, name) if self.unchecked else None
        with beside(queries):
            if isinstance(self.reach, Radius):
                parts = self._within(self.reach, rows, queries, progress, name, range(len(queries)))
                return self.assemble(parts, model)
            wanted = Nearest(self.reach)

            def search(start: int, stop: int) -> Neighbors:
                if is_sparse(queries) and not self.sparse:
                    return _search_as_dense(rows, queries[start:stop], wanted, progress)
                if stop - start == len(queries):
                    return rows.search(queries, wanted, progress, refuse)
                if refuse and not start:
                    refuse()
                return rows.search(queries[start:stop], wanted, progress)

            parts = self._nearest(wanted.k, search, range(len(queries)), queries, progress, name)
            return self.assemble(parts, model)

    def self_join_parts(
        self, rows: Rows, start: int, stop: int, leave_out: bool, model: Array, progress: Progress
    ) -> Parts:
        """With some of the index's own rows as the queries."""
        if start == stop:
            return []
        self.check_size(stop - start, model)
        if isinstance(k := self.reach, int):

            def search(first: int, last: int) -> Neighbors:
                return rows.search_rows(range(first, last), k, leave_out, model, progress)

            return self._nearest(k, search, range(start, stop), model, progress, "X")
        block = rows.read(start, stop, progress)
        queries = block.rows if on_gpu(model) else to_host(block.rows)
        own = (
            np.arange(start, stop)
            if len(block) == stop - start
            else block.table[POSITION].to_numpy()
        )
        if not len(own):
            none = np.empty(0, np.int64)
            ids = {ID: none}
            return [self.finish(Hits(np.zeros(stop - start, np.int64), np.empty(0), none, ids))]
        with beside(queries):
            return self._within(
                k[own], rows, queries, progress, "X", range(start, stop), own, leave_out
            )

    def _within(
        self,
        radius: Radius,
        rows: Rows,
        queries: Array,
        progress: Progress,
        name: str,
        span: range,
        own: Array | None = None,
        leave_out: bool = False,
    ) -> Parts:
        """For that `span` of the rows of `name`. The queries are all of them, or those at `own`."""
        parts, first = [], span.start
        for start, hits in radius.batches(rows, queries, self.keeps_hits, progress):
            stop = first + len(hits)
            if own is not None:
                at = own[start : start + len(hits)]
                stop = span.stop if start + len(hits) == len(own) else int(at[-1]) + 1
                hits = hits.where(hits.positions != at[hits.queries]) if leave_out else hits
                hits = hits.spread(at - first, stop - first)
            if not (finite := np.isfinite(hits.keys)).all():
                raise overflow(first + hits.queries[~finite][0], name)
            parts.append(self._finished(hits, first, name))
            first = stop
        return parts

    def _nearest(
        self,
        k: int,
        search: Callable[[int, int], Neighbors],
        queries: range,
        model: Array,
        progress: Progress,
        name: str,
    ) -> Parts:
        """``search(start, stop)`` for those rows of `name`: all at once, if there is room."""

        def part(start: int, stop: int) -> Sequence[Any]:
            found = search(start, stop)
            with beside(found.keys):
                if not (found.screened or all_finite(found.keys)):
                    bad = ~np.isfinite(to_host(found.keys)) & (to_host(found.positions) >= 0)
                    for row, _ in np.argwhere(bad)[:1]:
                        raise overflow(start + row, name)
                return self._finished(found, start, name)

        first, total = queries.start, len(queries)
        if memory.is_tiny(total, k):
            return [part(first, queries.stop)]
        result = sum(output.query_bytes(k) for output in self.outputs)
        if (step := memory.batch_size(total, k * self.hit_bytes, result, model)) >= total:
            return [part(first, queries.stop)]
        whole: Any = None
        for start in range(0, total, step):
            progress.narrow(start, stop := min(start + step, total), total)
            whole = filled(whole, part(first + start, first + stop), start, stop, total)
        return [whole]

    def _finished(self, found: Any, first: int, name: str) -> Sequence[Any]:
        try:
            return self.finish(found)
        except BadRows as bad:
            message, rows = bad.args
            raise ValueError(message.format(rows=rows + first, name=name)) from None


def _search_as_dense(rows: Rows, queries: Array, wanted: Nearest, progress: Progress) -> Neighbors:
    step = max(1, DENSE_BYTES // (queries.shape[1] * queries.dtype.itemsize))
    batches = (queries[start : start + step].to_dense() for start in range(0, len(queries), step))
    return wanted.join([rows.search(batch, wanted, progress) for batch in batches])


def overflow(row: int, name: str) -> ValueError:
    return ValueError(
        f"The distances or products for row {row} of {name} overflow float64. Scale the data down."
    )
