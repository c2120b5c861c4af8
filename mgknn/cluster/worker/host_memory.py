"""A worker's memory on the host: how much is left, and how it is allocated."""

from __future__ import annotations

import os
import socket
from typing import Any

import psutil

from mgknn import allocator
from mgknn.cluster.protocol.messages import Room

#: The share of a worker's memory limit beyond which Dask spills, and at which it ends the worker.
_SPILLS, _TERMINATES = 0.7, 0.95


def room(worker: Any) -> Room:
    memory, limit = psutil.virtual_memory(), worker.memory_manager.memory_limit
    if not limit:
        return Room(socket.gethostname(), memory.available, memory.total)
    free = min(_SPILLS * limit - psutil.Process().memory_info().rss, memory.available)
    return Room(worker.address, int(free), int(_SPILLS * limit))


def memory_left(worker: Any) -> int:
    """Bytes that the worker can take before it is ended, if Dask spills none of its data."""
    left = int(psutil.virtual_memory().available)
    if limit := worker.memory_manager.memory_limit:
        left = min(left, int(_TERMINATES * limit) - psutil.Process().memory_info().rss)
    return max(0, left)


def keep_freed_memory() -> None:
    """Undo the nanny's ``MALLOC_TRIM_THRESHOLD_``, unless the operator chose its value.

    With it glibc hands each large buffer back to the system and faults the next one in, which more
    than doubles a search's time on the CPU. These are the values at which glibc settles by itself.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536":
        allocator.keep_freed(2**26)
