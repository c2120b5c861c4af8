"""Asking an index one question for many queries, at once or as a lazy Dask array."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from mgknn.arrays import Array, like, namespace, to_host
from mgknn.deadline import Deadline
from mgknn.inputs.matrices import as_matrix
from mgknn.search.goals import Nearest
from mgknn.search.neighbors import Neighbors
from mgknn.shards import Rows


@dataclass(frozen=True)
class Output:
    """The shape and type of one query's part of one result array."""

    shape: tuple[int, ...]
    dtype: Any

    def empty(self, model: Array) -> Array:
        """No rows of it. Only numbers can be on the GPU."""
        array = np.empty((0, *self.shape), self.dtype)
        return like(array, model) if array.dtype.kind in "biuf" else array


@dataclass(frozen=True)
class Question:
    k: int
    #: Turns the neighbours into the arrays that `outputs` describes.
    finish: Callable[[Neighbors], Sequence[Array]]
    outputs: Sequence[Output]
    width: int
    timeout: float | None
    #: What the user called: an estimator's name, or "Index".
    asker: str

    def check_width(self, width: int, name: str = "X") -> None:
        if width != self.width:
            raise ValueError(
                f"{name} has {width} features, but {self.asker} is expecting {self.width} "
                "features as input."
            )

    def answer(self, rows: Rows, queries: Array, name: str = "X") -> Sequence[Array]:
        """For a checked matrix with at least one row."""
        self.check_width(queries.shape[1], name)
        return self._finished(rows.search(queries, Nearest(self.k), Deadline(self.timeout)), name)

    def _answer_partition(self, rows: Rows, partition: Any, name: str) -> Sequence[Array]:
        queries = as_matrix(partition, name)
        if not len(queries):
            return [output.empty(queries) for output in self.outputs]
        return self.answer(rows, queries, name)

    def answer_own(self, rows: Rows, start: int, stop: int, model: Array) -> Sequence[Array]:
        """With the index's own rows as the queries, each left out of its neighbours."""
        if start == stop:
            return [output.empty(model) for output in self.outputs]
        deadline, xp = Deadline(self.timeout), namespace(model)
        queries = like(rows.read(start, stop, deadline).rows, model)
        found = rows.search(queries, Nearest(self.k + 1), deadline)
        # Duplicates can push a row out of its own list; then the list's last entry goes instead.
        passed = (found.positions[:, : self.k] == xp.arange(start, stop)[:, None]).cumsum(axis=1)
        return self._finished(found.take(xp.arange(self.k) + passed), "X")

    def _finished(self, found: Neighbors, name: str) -> Sequence[Array]:
        finite = namespace(found.keys).isfinite(found.keys)
        if not finite.all():
            raise ValueError(
                f"The distances or products for row {np.argwhere(~to_host(finite))[0, 0]} of "
                f"{name} overflow float64. Scale the data down."
            )
        return self.finish(found)

    def lazily(self, rows: Rows, queries: Any) -> list[Any]:
        """For a Dask array whose blocks span every column."""
        arguments = [
            (TaskRef((queries.name, i, 0)), f"X (partition {i})")
            for i in range(queries.npartitions)
        ]
        sizes, model = queries.chunks[0], queries._meta
        return self._arrays(self._answer_partition, rows, arguments, sizes, model, queries)

    def lazily_own(self, rows: Rows, sizes: Sequence[int], model: Array) -> list[Any]:
        stops = np.cumsum(sizes).tolist()
        arguments = [(stop - size, stop, model) for size, stop in zip(sizes, stops, strict=True)]
        return self._arrays(self.answer_own, rows, arguments, tuple(sizes), model)

    def _arrays(
        self,
        function: Callable[..., Sequence[Array]],
        rows: Rows,
        arguments: Sequence[tuple[Any, ...]],
        sizes: tuple[Any, ...],
        model: Array,
        *dependencies: Any,
    ) -> list[Any]:
        """Each block is an ordinary unpinned task, which Dask can run again anywhere."""
        import dask.array as da

        token = uuid.uuid4().hex
        index, name = f"mgknn-index-{token}", f"mgknn-search-{token}"
        layer: dict[Any, Any] = {index: DataNode(index, rows), rows.lease: Task(rows.lease, int)}
        for i, rest in enumerate(arguments):
            layer[name, i] = Task(
                (name, i), _leased, TaskRef(rows.lease), function, TaskRef(index), *rest
            )
        searched = HighLevelGraph.from_collections(name, layer, dependencies)
        arrays = []
        for place, output in enumerate(self.outputs):
            part = f"mgknn-result-{place}-{token}"
            keys = [(part, i, *(0 for _ in output.shape)) for i in range(len(sizes))]
            picks = {k: Task(k, operator.getitem, TaskRef((name, k[1])), place) for k in keys}
            graph = HighLevelGraph(
                {**searched.layers, part: picks}, {**searched.dependencies, part: {name}}
            )
            chunks = (sizes, *((length,) for length in output.shape))
            arrays.append(da.Array(graph, part, chunks, meta=output.empty(model)))
        return arrays


def _leased(
    lease: object, function: Callable[..., Sequence[Array]], *arguments: Any
) -> Sequence[Array]:
    """As the second dependency of a task, the lease is never fused into it and keeps its key."""
    return function(*arguments)
