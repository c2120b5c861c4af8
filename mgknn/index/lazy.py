"""A request's answer as lazy Dask arrays."""

from __future__ import annotations

import operator
import uuid
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task, TaskRef

from mgknn.arrays import Array, to_host
from mgknn.index.outputs import Output
from mgknn.index.request import Request
from mgknn.index.shards import Rows
from mgknn.inputs.dataset import Description
from mgknn.inputs.lazy import header
from mgknn.inputs.sparse import gpu_model
from mgknn.progress import Progress
from mgknn.search.sparse_rows import SparseRows


def answer(request: Request, rows: Rows, queries: Any) -> list[Any]:
    """For a Dask array whose blocks span every column."""
    arguments = [
        (TaskRef((queries.name, i, 0)), f"X (partition {i})") for i in range(queries.npartitions)
    ]
    sizes, model = queries.chunks[0], header(queries)
    model = model if (on_gpu := gpu_model(model)) is None else on_gpu
    return _arrays(
        partial(_partition, request), request.outputs, rows, arguments, sizes, model, queries
    )


def answer_self_join(
    request: Request, rows: Rows, sizes: Sequence[int], leave_out: bool, model: Array
) -> list[Any]:
    arguments = [(*span, leave_out, model) for span in _spans(sizes)]
    join = partial(_self_join_partition, request)
    return _arrays(join, request.outputs, rows, arguments, tuple(sizes), model)


def own_rows(rows: Rows, described: Description, timeout: float | None) -> Any:
    sizes, output = (
        tuple(filter(None, described.sizes)),
        Output((described.width,), described.dtype),
    )
    arguments = [(*span, timeout) for span in _spans(sizes)]
    (array,) = _arrays(_read, [output], rows, arguments, sizes, np.empty(0))
    if not described.sparse:
        return array
    # Its blocks stay `SparseRows`, which a fit takes as they are.
    meta = SparseRows.none(0, np.float64).to_scipy()
    return type(array)(array.dask, array.name, array.chunks, described.dtype, meta=meta)


def _spans(sizes: Sequence[int]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate(sizes, initial=0)))


def _read(rows: Rows, start: int, stop: int, timeout: float | None) -> list[Any]:
    return [to_host(rows.read(start, stop, Progress(timeout)).rows)]


def _partition(request: Request, rows: Rows, partition: Any, name: str) -> list[Any]:
    queries, model = request.matrix(partition, name), gpu_model(partition)
    return request.answer(rows, queries, Progress(request.timeout), name, model)


def _self_join_partition(
    request: Request, rows: Rows, start: int, stop: int, leave_out: bool, model: Array
) -> list[Any]:
    parts = request.self_join_parts(rows, start, stop, leave_out, model, Progress(request.timeout))
    return request.assemble(parts, model)


def _arrays(
    function: Callable[..., list[Any]],
    outputs: Sequence[Output],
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
    for place, output in enumerate(outputs):
        part = f"mgknn-result-{place}-{token}"
        keys = [(part, i, *(0 for _ in output.shape)) for i in range(len(sizes))]
        picks = {k: Task(k, operator.getitem, TaskRef((name, k[1])), place) for k in keys}
        graph = HighLevelGraph(
            {**searched.layers, part: picks}, {**searched.dependencies, part: {name}}
        )
        chunks = (sizes, *((length,) for length in output.shape))
        arrays.append(da.Array(graph, part, chunks, meta=output.assemble([], model)))
    return arrays


def _leased(lease: object, function: Callable[..., list[Any]], *arguments: Any) -> list[Any]:
    """As the second dependency of a task, the lease is never fused into it and keeps its key."""
    return function(*arguments)
