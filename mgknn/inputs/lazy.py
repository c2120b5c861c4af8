"""Dask arrays and frames as arrays of whole rows, with every check that needs no computing."""

from __future__ import annotations

import importlib
import uuid
import warnings
from typing import Any

import dask
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Alias, Task, TaskRef
from distributed import futures_of

from mgknn.inputs import tables
from mgknn.inputs.matrices import check_has_rows, check_shape, stored_type
from mgknn.inputs.tensors import in_gpu_memory

#: The tasks of Dask's shuffles and joins that leave rows in their order of arrival.
_UNORDERED = ("diskshuffle-", "p2pshuffle-", "hashjoinp2p-")


def is_lazy(data: object) -> bool:
    return bool(dask.is_dask_collection(data))


def header(data: Any) -> Any:
    """What carries the column names and types of `data`, without computing it."""
    if not is_lazy(data):
        return data
    if _is_frame(data):
        return importlib.import_module("dask.dataframe.utils").make_meta(data)
    if hasattr(type(data), "numblocks"):
        return importlib.import_module("dask.array.utils").meta_from_array(data)
    return None


def _is_frame(collection: Any) -> bool:
    return hasattr(type(collection), "to_dask_array")


def needs_cluster(collection: Any) -> bool:
    """Whether it was persisted on a cluster, or has a shuffle that runs only on one."""
    names = (key for key in collection.__dask_graph__() if isinstance(key, str))
    return bool(futures_of(collection)) or any(n.startswith("shuffle-barrier-") for n in names)


def _shuffles(collection: Any) -> set[str]:
    names = {key[0] for key in collection.__dask_graph__() if isinstance(key, tuple)}
    return {name for name in names if isinstance(name, str) and name.startswith(_UNORDERED)}


def warn_of_separate_shuffles(X: Any, y: Any, name: str = "y") -> None:
    """An array made from a frame has its own copy of the frame's shuffles, with its own order,
    and so has whatever was computed from it earlier.

    This is no error, because sorting by a unique key afterwards puts the rows back in step.
    """
    if y is None or (_is_frame(X) and _is_frame(y)):
        return
    ours, theirs = (_shuffles(each) if is_lazy(each) else set() for each in (X, y))
    if not theirs <= ours or (ours and not theirs):
        warnings.warn(
            f"X and {name} come from separate runs of a shuffle or a merge, so their rows may be "
            "in different orders and be paired wrongly. Pass the frame's own columns, without "
            ".values, to_dask_array() or compute(), or persist() the frame first.",
            RuntimeWarning,
            stacklevel=2,
        )


def _by_rows(array: Any, name: str) -> Any:
    """A Dask array whose blocks span every column."""
    if not hasattr(type(array), "numblocks"):
        raise TypeError(f"{name} must be a Dask array or frame, not a {type(array).__name__}.")
    if array.ndim == 0:
        raise ValueError(f"{name} must have one row a sample, but is a scalar.")
    if all(blocks == 1 for blocks in array.numblocks[1:]):
        return array
    if np.isnan(array.shape[1:]).any():
        raise ValueError(f"The width of {name} is unknown; call compute_chunk_sizes() on it first.")
    return array.rechunk(dict.fromkeys(range(1, array.ndim), -1))


def delayed_partitions(collection: Any, name: str) -> list[Any]:
    """Unoptimised, so that collections from one source still share its tasks."""
    if _is_frame(collection):
        return list(collection.to_delayed(optimize_graph=False))
    return list(_by_rows(collection, name).to_delayed(optimize_graph=False).ravel())


def lazy_matrix(collection: Any, *, alone: bool = True) -> Any:
    """X as a Dask array of whole rows, whose blocks have yet to pass through `as_matrix`.

    A frame that is computed `alone` is simplified, so that only its own columns are read. Beside a
    lazy y it must not be: each would then get its own copy of a source that they share, and a
    source that differs from run to run would part the rows from their labels.
    """
    if _is_frame(collection):
        meta = header(collection)
        names, unknown = tables.column_names(meta), tables.may_hold_embedding(meta)
        if not unknown:
            check_shape((np.nan, *meta.shape[1:]), "X")
        parts = delayed_partitions(collection.simplify() if alone else collection, "X")
        sizes, width = (np.nan,) * len(parts), np.nan if unknown else meta.shape[1]
        return _matrix_of(parts, (sizes, (width,)), names, in_gpu_memory(meta))
    array = _by_rows(collection, "X")
    if array.ndim == 1 and array.dtype.kind == "O":
        return _matrix_of(delayed_partitions(array, "X"), (*array.chunks, (np.nan,)), None, False)
    check_shape(array.shape, "X")
    check_has_rows(array.shape, "X")
    if array.dtype.kind != "O":
        stored_type(array.dtype, "X")
    return array


def _matrix_of(parts: list[Any], chunks: Any, names: list[Any] | None, on_gpu: bool) -> Any:
    import dask.array as da

    name = f"mgknn-rows-{uuid.uuid4().hex}"
    layer: dict[Any, Any] = {
        (name, i, 0): Task((name, i, 0), checked_columns, TaskRef(part.key), i, names)
        for i, part in enumerate(parts)
    }
    # Every part carries the whole graph. A frame's may hold an alias that does not know its own
    # key, which an array's optimiser would lose.
    for key, node in parts[0].dask.items():
        layer[key] = Alias(key, node.target) if isinstance(node, Alias) else node
    graph = HighLevelGraph.from_collections(name, layer)
    meta = importlib.import_module("cupy" if on_gpu else "numpy").empty((0, 0))
    return da.Array(graph, name, chunks, meta=meta)


def checked_columns(
    partition: Any, number: int, expected: list[Any] | None, name: str = "X"
) -> Any:
    """A task. Dask does not hold partitions to their frame's columns."""
    names = tables.column_names(partition)
    if len(partition) and names != expected:
        raise ValueError(
            f"Partition {number} of {name} has the columns {names}, but the frame has {expected}."
        )
    return partition
