"""Whether a result fits in the memory that is free, and in what batches to find it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress

import psutil
from dask.utils import format_bytes
from distributed import get_worker
from distributed.system import MEMORY_LIMIT

from mgknn.arrays import Array, beside, namespace, on_gpu
from mgknn.index.outputs import Output
from mgknn.inputs.dataset import Description
from mgknn.search import driver

#: Up to this many bytes are taken for granted, since asking costs as much as a small search.
SMALL = 2**25
#: Neighbours are copied as they are joined and counted, so at one time they and the result may
#: take only this share of the free memory.
_SHARE = 1 / 4
#: Most bytes of neighbours in a batch, once there have to be batches.
_BATCH_BYTES = 2**28


def free() -> int:
    """What the machine has free, within the limits of this container and of this worker."""
    used = psutil.Process().memory_info()
    # Mapped files, such as a worker's shards, give way when memory is needed.
    unused = (_worker_limit() or MEMORY_LIMIT) - used.rss + getattr(used, "shared", 0)
    return max(0, min(int(psutil.virtual_memory().available), int(unused)))


def _worker_limit() -> int | None:
    with suppress(ValueError):
        return int(get_worker().memory_manager.memory_limit or 0) or None
    return None


def _swap() -> int:
    """A worker would be restarted before it could use any."""
    return 0 if _worker_limit() else int(psutil.swap_memory().free)


def hit_bytes(described: Description) -> int:
    """What one neighbour takes: its key, its position, and its label, target or id."""
    targets = described.targets
    return 16 + (math.prod(targets.shape) * targets.dtype.itemsize if targets else 0)


def is_tiny(n_queries: int, k: int) -> bool:
    """Whether a search is so short that even adding up its sizes would show in its time."""
    return n_queries <= 64 and k <= 1024


def check_result(outputs: Sequence[Output], n_queries: int, k: int, model: Array) -> None:
    """Refuse a result that cannot fit where it is to go: beside `model`, if it is numbers."""
    sizes = [n_queries * output.query_bytes(k) for output in outputs]
    if sum(sizes) <= SMALL:
        return
    gpu = sum(s for s, out in zip(sizes, outputs, strict=True) if out.numeric and on_gpu(model))
    host = sum(sizes) - gpu
    if host > SMALL and host > (room := free()) and host > room + _swap():
        whose = "this worker" if _worker_limit() else "this process"
        raise _refusal(n_queries, host, f"{whose} has only {format_bytes(room)} free")
    if gpu > SMALL and not _fits_on_gpu(gpu, model):
        raise _refusal(n_queries, gpu, "the GPU that holds the queries has less free")


def _fits_on_gpu(size: int, model: Array) -> bool:
    """The allocator has the last word, since managed memory can exceed the GPU's own."""
    with beside(model):
        if (known := driver.gpu_memory()) is None or size > known[0]:
            try:
                namespace(model).empty(size, "uint8")
            except MemoryError:
                return False
    return True


def _refusal(n_queries: int, size: int, shortage: str) -> ValueError:
    return ValueError(
        f"The result is too large: that of {n_queries:,} queries takes {format_bytes(size)}, but "
        f"{shortage}. Pass the queries as a Dask array, for a lazy result that is computed one "
        "partition at a time; if they are one, use smaller partitions. A search of the fitted "
        "rows is lazy if those were a Dask array. Or ask for fewer neighbours or queries."
    )


def batch_size(n_queries: int, working: int, result: int, queries: Array) -> int:
    """How many queries to search at once: all, if there is ample room.

    `working` and `result` are the bytes of one query's neighbours and of its answer.
    """
    if (need := n_queries * (working + result)) <= SMALL:
        return n_queries
    room = free()
    if on_gpu(queries):
        with beside(queries):
            room = min(room, (driver.gpu_memory() or (room,))[0])
    if need <= _SHARE * room:
        return n_queries
    spare = _SHARE * (room - n_queries * result)
    return max(1, int(min(max(spare, SMALL / 4), _BATCH_BYTES)) // (working + result))
