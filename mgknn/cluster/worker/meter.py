"""What a worker counts for the catalog and for Prometheus. The counts travel in its reports."""

from __future__ import annotations

import bisect
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from mgknn.cluster.protocol import costs
from mgknn.cluster.protocol.messages import BUCKETS, Batch, Demand, Group, Usage
from mgknn.search import overflows
from mgknn.search.devices import Device


class Meter:
    """Owns the counts of the batches that this worker has coordinated."""

    def __init__(self) -> None:
        self._queries, self._batches, self._seconds = 0, [0] * len(BUCKETS), 0.0
        self._demand: dict[str, Demand] = {}
        self._under_way: Counter[str] = Counter()

    @contextmanager
    def counting(self, batch: Batch, group: Group, device: Device) -> Iterator[None]:
        index, count, began = batch.spec.id, len(batch.queries), time.monotonic()
        spec, waste = batch.spec, 0.0
        if len(group) > 1 and not costs.worth_spreading(
            spec, device, count + batch.remaining, len(group)
        ):
            waste = costs.fan_out(len(group), batch.nbytes)
            waste += costs.blocks(device.kind == "cpu", 1 + spec.n_shards // len(group), count)
        known = self._demand.get(index, Demand())
        self._demand[index] = replace(
            known, wasted=known.wasted + waste, ahead=waste * batch.remaining / count
        )
        self._under_way[index] += 1
        try:
            yield
        finally:
            self._under_way[index] -= 1
        seconds = time.monotonic() - began
        self._queries, self._seconds = self._queries + count, self._seconds + seconds
        self._batches[bisect.bisect_left(BUCKETS, seconds)] += 1
        if batch.scope is None or batch.scope.leads:
            self.count(batch.scope.index if batch.scope else index, queries=count)

    def count(self, index: str, queries: int = 0, writes: int = 0) -> None:
        known = self._demand.get(index, Demand())
        self._demand[index] = replace(
            known, queries=known.queries + queries, writes=known.writes + writes
        )

    def demand(self) -> dict[str, Demand]:
        """Since the last call. An index is listed for as long as a batch of it is under way."""
        demand, self._under_way = self._demand, +self._under_way
        self._demand = dict.fromkeys(self._under_way, Demand())
        return demand

    def usage(self, answered: Mapping[str, int], gpu_memory: tuple[int, int] | None) -> Usage:
        counts = self._queries, tuple(self._batches), self._seconds
        return Usage(*counts, dict(answered), overflows.totals(), gpu_memory)
