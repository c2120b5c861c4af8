"""The pool that CuPy allocates from, which may be its own or RMM's.

The driver counts all of a pool as used. Importing cuDF hands CuPy's allocations to RMM, as does
dask-cuda on request; RMM too reports a full GPU as a MemoryError.
"""

from __future__ import annotations

import sys
from typing import Any


def of_cupy(cupy: Any) -> list[Any]:
    """The default pool, which may hold blocks from before a change, and then any other in use."""
    default, current = cupy.get_default_memory_pool(), _current(cupy)
    return [default] if current is None or current is default else [default, current]


def _current(cupy: Any) -> Any:
    owner = getattr(cupy.cuda.get_allocator(), "__self__", None)
    return owner if isinstance(owner, cupy.cuda.MemoryPool | cupy.cuda.MemoryAsyncPool) else None


def _rmm_resources(cupy: Any) -> list[Any]:
    """Those that CuPy's allocations pass through, in that order."""
    hook = sys.modules.get("rmm.allocators.cupy")
    if hook is None or cupy.cuda.get_allocator() is not hook.rmm_cupy_allocator:
        return []
    resources = [sys.modules["rmm"].mr.get_current_device_resource()]
    while hasattr(resources[-1], "get_upstream"):
        resources.append(resources[-1].get_upstream())
    return resources


def _allocated(resource: Any) -> int | None:
    """Bytes that have passed through it and are still in use, if it counts them."""
    if hasattr(resource, "allocation_counts"):
        return int(resource.allocation_counts.current_bytes)
    return resource.get_allocated_bytes() if hasattr(resource, "get_allocated_bytes") else None


def start_counting(cupy: Any) -> None:
    """An RMM pool tells its size but not how much of it is in use, so have RMM count that."""
    for resource in (resources := _rmm_resources(cupy)):
        if _allocated(resource) is not None:
            return
        if hasattr(resource, "pool_size"):
            mr = sys.modules["rmm"].mr
            mr.set_current_device_resource(mr.StatisticsResourceAdaptor(resources[0]))
            return


def room(cupy: Any, free: int) -> int:
    """Bytes that CuPy could still allocate, given those that the driver has `free`."""
    free += sum(pool.free_bytes() for pool in of_cupy(cupy))
    limits = []
    if (pool := _current(cupy)) is not None and pool.get_limit():
        limits.append(pool.get_limit() - pool.used_bytes())
    start_counting(cupy)
    used = 0
    for resource in _rmm_resources(cupy):
        # A counter that was added later has missed what came before it.
        used = max(used, allocated := _allocated(resource) or 0)
        if hasattr(resource, "pool_size"):
            free += resource.pool_size() - used
            break
        if hasattr(resource, "get_allocation_limit"):
            limits.append(resource.get_allocation_limit() - allocated)
    return max(0, min([free, *limits]))
