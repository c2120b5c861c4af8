"""Everything that a worker asks of its device: the seam at which a benchmark emulates one."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from mgknn.arrays import Array
from mgknn.cluster.protocol.messages import Room
from mgknn.cluster.protocol.spec import Spec
from mgknn.cluster.worker import host_memory
from mgknn.errors import Refusal
from mgknn.search import devices, driver, engine
from mgknn.search.block import Block
from mgknn.search.devices import Device
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import QueryType
from mgknn.search.searcher import F, Searcher


class Hardware:
    """The real devices. It owns nothing. Any call may block, so an executor makes it."""

    def select(self, choice: str) -> Device:
        return devices.select(choice)

    def uses_cpu(self, choice: str) -> bool:
        """Whether `select` is sure to give the CPU. It starts no CUDA context."""
        return choice == "cpu" or (choice == "auto" and not driver.gpu_count())

    def open(self, block: Block, spec: Spec, device: Device, monitor: Monitor) -> Searcher:
        return engine.open_searcher(block, spec.metric, device, monitor, copy=False)

    def combine(
        self, searchers: Sequence[Searcher], spec: Spec, device: Device, monitor: Monitor
    ) -> Searcher:
        return engine.combine_searchers(searchers, spec.metric, device, monitor)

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
        rooms = {"cpu": host_memory.room(worker)}
        if gpu := driver.gpu_memory():
            rooms["gpu"] = Room(driver.gpu_identity(), *gpu)
        return rooms


#: What this process's workers use.
current = Hardware()


def selected(choice: str, monitor: Monitor) -> Device:
    """A choice that this worker cannot honour is refused."""
    try:
        with monitor.slow_step():
            return current.select(choice)
    except ValueError as error:
        raise Refusal(str(error)) from None
