"""mgknn's metrics, on the scheduler's own ``/metrics`` page. docs/operations.md lists them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from mgknn.cluster.protocol import dask_internals
from mgknn.cluster.protocol.messages import BUCKETS
from mgknn.cluster.scheduler import status
from mgknn.cluster.scheduler.membership import Members
from mgknn.cluster.scheduler.names import Names
from mgknn.cluster.scheduler.state import ClusterState

_EVENTS = {
    "retry": ("retries", "Attempts that failed and were made again"),
    "evict": ("evictions", "Times that a worker was routed around"),
    "kill": ("kills", "Workers killed so that their nannies replace them"),
    "lost": ("workers_lost", "Workers that went without handing over"),
    "repair": ("repairs", "Copies of shards made or reloaded after a fit"),
}
_TALLIES = {
    "queries": "Queries answered",
    "writes": "Upserts and deletes that returned",
    "timeouts": "Calls whose timeout passed while they waited for the cluster",
}


def export(
    scheduler: Any, state: ClusterState, names: Names, counts: Mapping[str, int]
) -> ExitStack:
    """Until the result is closed."""
    from prometheus_client import REGISTRY

    stack, collector = ExitStack(), _Collector(scheduler, state, names, counts)
    REGISTRY.register(collector)
    stack.callback(REGISTRY.unregister, collector)
    return stack


@dataclass(eq=False)
class _Collector:
    """Reads the catalog when the page is scraped. It owns nothing."""

    scheduler: Any
    state: ClusterState
    names: Names
    counts: Mapping[str, int]

    def describe(self) -> list[Any]:
        """Claims no names, so that several schedulers can share a process."""
        return []

    def collect(self) -> Iterator[Any]:
        from prometheus_client.core import CounterMetricFamily

        if dask_internals.is_being_scraped(self.scheduler):
            for action, (name, meaning) in _EVENTS.items():
                yield CounterMetricFamily(f"mgknn_{name}", meaning, self.counts.get(action, 0))
            yield from _of_indexes(self.state, self.names)
            yield from _of_workers(self.state.members)


def _of_indexes(state: ClusterState, names: Names) -> list[Any]:
    from prometheus_client.core import CounterMetricFamily as Counter
    from prometheus_client.core import GaugeMetricFamily as Gauge

    counters = {
        name: Counter(f"mgknn_index_{name}", meaning, labels=["index"])
        for name, meaning in _TALLIES.items()
    }
    available = Gauge("mgknn_index_available", "Whether it can answer", labels=["index"])
    missing = Gauge("mgknn_copies_missing", "Copies of shards yet to be made", labels=["index"])
    for name in names.awaited:
        available.add_metric([name], 0)
    unnamed = {entry for entry in state.entries.values() if entry.ready}
    for name, publication in names.publications.items():
        unnamed.discard(entry := state.entries[publication.index])
        unnamed -= (
            {*map(state.entries.get, state.logs[entry.id].segments.values())}
            if entry.id in state.logs
            else set()
        )
        available.add_metric([name], status.is_available(entry, state))
        missing.add_metric([name], status.all_copies_missing(entry, state))
        for kind, counter in counters.items():
            counter.add_metric([name], entry.tally[kind])
    missing.add_metric([""], sum(status.copies_missing(each, state.members) for each in unnamed))
    return [available, missing, *counters.values()]


def _of_workers(members: Members) -> list[Any]:
    from prometheus_client.core import CounterMetricFamily as Counter
    from prometheus_client.core import GaugeMetricFamily as Gauge
    from prometheus_client.core import HistogramMetricFamily as Histogram

    label = ["worker"]
    queries = Counter("mgknn_queries", "Queries answered, by coordinating worker", labels=label)
    latency = Histogram("mgknn_batch_seconds", "Time to answer a batch of queries", labels=label)
    screens = Counter(
        "mgknn_screen_answers",
        "Searches of a shard for a query, by the screen that did not overflow",
        labels=[*label, "screen"],
    )
    overflows = Counter(
        "mgknn_screen_overflows",
        "Searches of a shard for a query that the screen passed on to a slower one",
        labels=[*label, "screen"],
    )
    used = Gauge("mgknn_gpu_memory_used_bytes", "In use on the worker's GPU", labels=label)
    total = Gauge("mgknn_gpu_memory_total_bytes", "On the worker's GPU", labels=label)
    ends = [*map(str, map(float, BUCKETS[:-1])), "+Inf"]
    for member in members.values():
        if not (member.address and member.stamp):
            continue
        worker, usage = [member.address], member.usage
        queries.add_metric(worker, usage.queries)
        buckets = list(zip(ends, accumulate(usage.batches), strict=True))
        latency.add_metric(worker, buckets, usage.seconds)
        for screen, count in usage.answered.items():
            screens.add_metric([*worker, screen], count)
        for screen, count in usage.overflowed.items():
            overflows.add_metric([*worker, screen], count)
        for gauge, size in zip([used, total], usage.gpu_memory or (), strict=False):
            gauge.add_metric(worker, size)
    return [queries, latency, screens, overflows, used, total]
