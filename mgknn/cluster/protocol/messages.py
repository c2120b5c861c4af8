"""What the client, the catalog and the workers tell each other."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.errors import ClusterError, WorkerCrashError
from mgknn.search.metrics import Metric
from mgknn.search.query_types import Nearest, QueryType
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt

#: Most bytes of rows, queries or results in one message, so that none takes long to arrive.
MESSAGE_BYTES = 2**25

#: An index's id, and a shard's number in it.
ShardKey = tuple[str, int]


@dataclass(frozen=True)
class Column:
    """The shape and type of one row of an array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class Spec:
    """An index on a cluster. It never changes, and goes along with every request."""

    id: str
    metric: Metric
    device: str
    replicas: int
    n_rows: int
    n_shards: int
    rows: Column
    payload: Mapping[str, Column]
    #: The saved index or data that it was loaded from, if any.
    origin: str = ""

    def span(self, shard: int) -> tuple[int, int]:
        """A shard's first position and the one after its last. Sizes differ by one at most."""
        return shard * self.n_rows // self.n_shards, (shard + 1) * self.n_rows // self.n_shards

    @property
    def columns(self) -> list[Column]:
        return [self.rows, *self.payload.values()]

    @property
    def row_bytes(self) -> int:
        return sum(column.nbytes for column in self.columns)


@dataclass(frozen=True)
class Route:
    """The catalog's word on where an index's shards can be reached."""

    #: For each shard, the healthy workers that have it, best first.
    holders: tuple[tuple[str, ...], ...]
    #: For each shard, the healthy workers that could take it, best first.
    takers: tuple[tuple[str, ...], ...]
    #: Shards of which no copy is known, and for how many seconds.
    missing: Mapping[int, float]


@dataclass(frozen=True)
class Orders:
    """What a worker should do next. Repeating them is harmless."""

    #: Shards to copy, each with the workers that have it.
    fetch: Mapping[ShardKey, tuple[str, ...]] = field(default_factory=dict)
    #: Shards to read from files.
    restore: Mapping[ShardKey, Excerpt] = field(default_factory=dict)
    #: Shards to load onto the device, and to unload from it.
    serve: frozenset[ShardKey] = frozenset()
    rest: frozenset[ShardKey] = frozenset()
    #: Copies to delete, and indexes to delete altogether.
    drop: frozenset[ShardKey] = frozenset()
    forget: frozenset[str] = frozenset()
    specs: Mapping[str, Spec] = field(default_factory=dict)

    @property
    def building(self) -> set[str]:
        """The indexes that the worker has work to do for."""
        return {index for index, _ in (*self.fetch, *self.restore, *self.serve)}


#: The upper ends of the latency histogram's buckets, in seconds.
BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, math.inf)


@dataclass(frozen=True)
class Usage:
    """Totals since the worker's process began."""

    queries: int = 0
    #: The batches that it coordinated, in each bucket, and the time that they took.
    batches: tuple[int, ...] = (0,) * len(BUCKETS)
    seconds: float = 0.0
    #: Searches of one shard for one query, by the screen that sufficed.
    answered: Mapping[str, int] = field(default_factory=dict)
    #: The same, by each screen that did not.
    overflowed: Mapping[str, int] = field(default_factory=dict)
    #: Bytes in use on its GPU, and in all.
    gpu_memory: tuple[int, int] | None = None


@dataclass(frozen=True)
class Report:
    """A worker's state, in answer to orders."""

    #: The worker's own clock. Orders quote it, and are void if it is old.
    stamp: float = 0.0
    #: Every index of which it has any file.
    indexes: frozenset[str] = frozenset()
    held: frozenset[ShardKey] = frozenset()
    serving: frozenset[ShardKey] = frozenset()
    #: Orders that have failed since the last report, by index.
    failures: Mapping[str, Fault] = field(default_factory=dict)
    #: Set if it is stalled, or its CUDA context is ruined.
    trouble: Fault | None = None
    #: By index: its device's name, why it is not the GPU, and the queries each path answered.
    devices: Mapping[str, str] = field(default_factory=dict)
    warnings: Mapping[str, str] = field(default_factory=dict)
    answered: Mapping[str, Mapping[str, int]] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)


@dataclass(frozen=True)
class Batch:
    spec: Spec
    queries: Array
    query_type: QueryType[Any]
    limits: Limits
    #: Only a first attempt sends device buffers, since their receiver may have no room for them.
    first: bool = False
    #: The workers of the NCCL group to try, its leader first.
    members: tuple[str, ...] = ()

    def of(self, queries: Array) -> Batch:
        return replace(self, queries=queries)

    @property
    def joinable(self) -> bool:
        """Whether it may share a batch. A retry may be poison, and a radius search be refused."""
        count, size = len(self.queries), self.queries.nbytes
        small = count <= 64 and count * self.reply_bytes <= 2**16 and size <= count * 2**17
        return small and self.first and not self.members and isinstance(self.query_type, Nearest)

    @property
    def reply_bytes(self) -> int:
        """For one query."""
        return reply_bytes(self.spec, self.query_type)


def reply_bytes(spec: Spec, query_type: QueryType[Any]) -> int:
    return query_type.per_query * (16 + spec.row_bytes - spec.rows.nbytes)


@dataclass(frozen=True)
class Partial:
    """What the search found within the named shards."""

    shards: tuple[int, ...]
    found: Any
    #: Whether the worker would have taken the queries as a device buffer.
    takes_buffers: bool
    #: When it was ready, in seconds since the epoch.
    ready: float


@dataclass(frozen=True)
class Answer:
    found: Any
    over_nccl: bool


def check_each_shard_once(spec: Spec, searched: Iterable[tuple[int, ...]]) -> None:
    seen = sorted(shard for shards in searched for shard in shards)
    if seen != list(range(spec.n_shards)):
        raise RuntimeError(f"The partial results cover shards {seen}, not each shard once.")


@dataclass(frozen=True)
class Attempt:
    #: Each wanted shard appears exactly once.
    shards_of: Mapping[str, tuple[int, ...]]
    #: After a crash: with no other such attempt in the cluster, and on one worker first.
    alone: bool
    #: Seconds allowed for connecting. Short at first, because Dask keeps dialling a dead address.
    connect: float


@dataclass(frozen=True)
class Look:
    """A worker's process, as its nanny sees it from outside."""

    #: Stopped by a signal.
    stopped: bool = False
    #: How long the slowest of our steps has been under way, and in which phase.
    step_age: float = 0.0
    phase: str = ""
    #: That step may be slow through no fault of ours: it is a compilation, its thread is starved
    #: of CPU or disk, or someone else's code is running and may hold the GIL or the GPU.
    excused: bool = False


RELEASE = "mgknn-release"

PAUSED = (
    "It is so near its memory limit that Dask has paused it, and runs no task there, such as a "
    "lazy result's. Raise the limit, add workers, or close an index."
)


def lease_key(index: str) -> str:
    """The key of a task that every lazy result of the index depends on."""
    return f"mgknn-lease-{index}"


@dataclass(frozen=True)
class Readiness:
    """How a fit stands once there is nothing more to wait for."""

    #: Shards that have to be sent again.
    missing: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()
    #: Why no worker can take the index.
    fault: Fault | None = None


def check_name(name: object) -> None:
    if not isinstance(name, str):
        raise TypeError(f"An index's name must be a string, not a {type(name).__name__}.")
    if not name.strip() or not name.isprintable():
        raise ValueError(f"An index's name must be printable and not blank, unlike {name!r}.")


#: The phase in which a shard is read from files.
RESTORE = "restore"


def no_workers(limits: Limits) -> str:
    return (
        f"No worker became available within mgknn.recovery-timeout ({limits.recovery:g} s). "
        "Start or scale the cluster."
    )


def failure(state: Readiness, limits: Limits) -> Exception:
    fault = state.fault
    if fault is None or fault.kind is Kind.UNREACHABLE:
        return ClusterError(no_workers(limits))
    if fault.kind is Kind.REFUSED:
        return ValueError(f"Worker {fault.worker}: {fault.detail}")
    error = WorkerCrashError if fault.kind is Kind.CRASHED else ClusterError
    return error(f"No worker could take the index; last, {fault}")
