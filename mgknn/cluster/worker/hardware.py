"""Everything that a worker asks of its device: the seam at which a benchmark emulates one."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any

import psutil

from mgknn.arrays import Array
from mgknn.cluster.protocol.messages import Room
from mgknn.cluster.protocol.spec import Spec
from mgknn.search import devices, driver, engine
from mgknn.search.block import Block
from mgknn.search.devices import Device
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F, Searcher

#: The share of a worker's memory limit beyond which Dask spills, and at which it ends the worker.
_SPILLS, _TERMINATES = 0.7, 0.95


class Hardware:
    """The real devices. It owns nothing. Any call may block, so an executor makes it."""

    def select(self, choice: str) -> Device:
        return devices.select(choice)

    def uses_cpu(self, choice: str) -> bool:
        """Whether `select` is sure to give the CPU. It starts no CUDA context."""
        return choice == "cpu" or (choice == "auto" and not driver.gpu_count())

    def open(self, block: Block, spec: Spec, device: Device, monitor: Monitor) -> Searcher:
        return engine.open_searcher(block, spec.metric, device, monitor, copy=False)

    def join(
        self, searchers: Sequence[Searcher], spec: Spec, device: Device, monitor: Monitor
    ) -> Searcher:
        return engine.join_searchers(searchers, spec.metric, device, monitor)

    def search(
        self,
        query_type: QueryType[F],
        searchers: Mapping[int, Searcher],
        queries: Array,
        device: Device,
        monitor: Monitor,
    ) -> F:
        return engine.search_all(query_type, searchers, device.put(queries), monitor)

    def room(self, worker: Any) -> dict[str, Room]:
        """By kind of device. A GPU is listed once the worker uses it."""
        memory, limit = psutil.virtual_memory(), worker.memory_manager.memory_limit
        rooms = {"cpu": Room(socket.gethostname(), memory.available, memory.total)}
        if limit:
            free = min(_SPILLS * limit - psutil.Process().memory_info().rss, memory.available)
            rooms["cpu"] = Room(worker.address, int(free), int(_SPILLS * limit))
        if gpu := driver.gpu_memory():
            rooms["gpu"] = Room(driver.gpu_identity(), *gpu)
        return rooms


#: What this process's workers use.
current = Hardware()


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
    if psutil.LINUX and os.environ.get("MALLOC_TRIM_THRESHOLD_") == "65536":
        trim_threshold, mmap_threshold, library = -1, -3, ctypes.CDLL(None)
        if hasattr(library, "mallopt"):  # musl has neither the function nor the problem.
            library.mallopt(trim_threshold, 2**26)
            library.mallopt(mmap_threshold, 2**25)
