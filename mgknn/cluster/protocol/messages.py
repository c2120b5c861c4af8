"""What callers, the catalog, the workers and their nannies tell each other.

These are values: they own nothing, and never change.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from mgknn.arrays import Array
from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.logs import Scope
from mgknn.cluster.protocol.spec import Spec
from mgknn.live.fetching import Fetch
from mgknn.live.selection import Selection
from mgknn.search.block import bytes_a_row
from mgknn.search.devices import Device
from mgknn.search.query_types import Nearest, QueryType
from mgknn.settings import Limits
from mgknn.storage.contents import Excerpt, Header

#: Most bytes of rows, queries or results in one message, so that none takes long to arrive.
MESSAGE_BYTES = 2**25
#: Most queries in a small call, which workers take before the others.
SMALL = 64
#: The phase in which a shard is read from files.
RESTORE = "restore"

#: An index's id, and a shard's number in it.
ShardKey = tuple[str, int]
#: Workers that between them serve each shard once, and the shards of each.
Group: TypeAlias = Mapping[str, tuple[int, ...]]


# A search: from a caller to a coordinator, and on to the rest of its group.


@dataclass(frozen=True)
class Route:
    """The catalog's word on where an index can be searched. Callers keep it until it is refused."""

    #: It rises whenever `groups`, `widest`, `workers` or `streams` changes.
    version: int
    #: The healthy workers.
    workers: tuple[str, ...]
    #: The groups to share batches among.
    groups: tuple[Group, ...]
    #: The group of the durable copies, which spans all the workers; None if a shard has none.
    widest: Group | None
    #: Whether a GPU has no room for its shards, so that each batch brings them over the bus.
    streams: bool
    #: What the workers search on: one of their devices, and a GPU if any has one.
    device: Device
    #: For each shard, some healthy workers that have it, best first.
    holders: tuple[tuple[str, ...], ...]
    #: For each shard, the healthy workers that are meant to have it.
    planned: tuple[tuple[str, ...], ...]
    #: Shards of which no copy is known, and for how many seconds.
    missing: Mapping[int, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Lookup:
    """What a name stands for, which workers vouch for until the names' `epoch` moves on."""

    edition: str
    epoch: int
    #: None if the caller knows this edition.
    news: tuple[Spec, Header] | None


@dataclass(frozen=True)
class Attempt:
    """Where one try at a request goes."""

    #: Each wanted shard appears exactly once.
    shards_of: Group
    #: After a crash: with no other such attempt in the cluster, and on one worker first.
    alone: bool
    #: Seconds allowed for connecting. Short at first, because Dask keeps dialling a dead address.
    connect: float


@dataclass(frozen=True)
class Batch:
    """Queries that one group answers together."""

    spec: Spec
    #: Or the positions of the index's own rows, which the coordinator reads.
    queries: Array | range
    query_type: QueryType[Any]
    limits: Limits
    #: Whose turn it takes on a worker.
    caller: str = ""
    #: Whether it comes from calls of at most `SMALL` queries.
    small: bool = False
    #: How many queries of its call are still to be sent.
    remaining: int = 0
    #: Whether each of the index's own rows is left out of its neighbours.
    leave_out: bool = False
    #: Only a first attempt sends device buffers, since their receiver may have no room for them.
    first: bool = False
    #: The workers of the NCCL group to try, its leader first.
    ranks: tuple[str, ...] = ()
    #: Whether it waits for that group to form, rather than go over Dask's comms meanwhile.
    waits: bool = False
    #: The version of the route that it follows. A worker that knows a later one refuses it.
    route: float = math.inf
    #: For the start of a call by name: the names' epoch when the caller looked the name up.
    epoch: int | None = None
    #: Unless it sees all of the spec's rows, and no others.
    scope: Scope | None = None

    def of(self, queries: Array) -> Batch:
        return replace(self, queries=queries)

    @property
    def searched(self) -> Spec:
        """For weighing its work: the spec, with the rows of any small segments counted in."""
        if not self.scope:
            return self.spec
        return replace(self.spec, n_rows=self.spec.n_rows + self.scope.small_rows)

    @property
    def joinable(self) -> bool:
        """Whether it may share a batch. A retry may be poison, and a radius search be refused."""
        if not (self.small and self.first) or self.ranks or isinstance(self.queries, range):
            return False
        modest = len(self.queries) * self.reply_bytes <= 2**16 and self.query_bytes <= 2**17
        return modest and isinstance(self.query_type, Nearest | Fetch)

    @property
    def selects(self) -> bool:
        """Whether it asks for the rows that pass, and has no real query."""
        return isinstance(self.query_type, Selection)

    @property
    def has_table(self) -> bool:
        """Whether its result has rows' columns. Then it is never split, and stays on the host."""
        return isinstance(self.query_type, Selection | Fetch)

    @property
    def query_bytes(self) -> int:
        """For one query."""
        if isinstance(self.queries, range):
            return self.spec.rows.nbytes
        return bytes_a_row(self.queries)

    @property
    def reply_bytes(self) -> int:
        """For one query."""
        return self.query_type.per_query * (16 + self.spec.row_bytes - self.spec.rows.nbytes)

    @property
    def nbytes(self) -> int:
        """Of the queries and their results."""
        return len(self.queries) * (self.query_bytes + self.reply_bytes)

    @property
    def silence(self) -> float:
        """Seconds that it may take to arrive. Only a batch for rows that stream needs longer."""
        return self.limits.stall * max(1, self.nbytes // MESSAGE_BYTES)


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
    """What a coordinator found for a batch."""

    found: Any
    #: Whether the batch's ranks would form no NCCL group.
    declined: bool = False


def check_each_shard_once(spec: Spec, searched: Iterable[tuple[int, ...]]) -> None:
    seen = sorted(shard for shards in searched for shard in shards)
    if seen != list(range(spec.n_shards)):
        raise RuntimeError(f"The partial results cover shards {seen}, not each shard once.")


# Upkeep: the catalog's orders to a worker, its report, and its nanny's look at it.


@dataclass(frozen=True)
class Orders:
    """What a worker should do next. Repeating them is harmless."""

    #: Shards to copy, each with the workers that have it.
    fetch: Mapping[ShardKey, tuple[str, ...]] = field(default_factory=dict)
    #: Shards to read from files.
    restore: Mapping[ShardKey, Excerpt] = field(default_factory=dict)
    #: Shards to load onto the device; to unload once no query uses them; and to unload at once.
    serve: frozenset[ShardKey] = frozenset()
    rest: frozenset[ShardKey] = frozenset()
    unload: frozenset[ShardKey] = frozenset()
    #: Copies to delete, and indexes to delete altogether.
    drop: frozenset[ShardKey] = frozenset()
    forget: frozenset[str] = frozenset()
    specs: Mapping[str, Spec] = field(default_factory=dict)
    #: The version of each index's route, and the epoch of the published names.
    routes: Mapping[str, int] = field(default_factory=dict)
    epoch: int = 0
    #: The epoch of the writer of each index that changes, and the latest that has been given out.
    writers: Mapping[str, int] = field(default_factory=dict)
    latest_writer: int = 0
    #: Whether it may take memory that nobody has planned, to make one block of an index's shards.
    may_combine: bool = False

    @staticmethod
    def combined(parts: Collection[Orders], specs: Mapping[str, Spec]) -> Orders:
        """Orders for different indexes, as one."""
        fetch = {key: sources for part in parts for key, sources in part.fetch.items()}
        restore = {key: excerpt for part in parts for key, excerpt in part.restore.items()}
        sets = {
            name: frozenset[Any]().union(*(getattr(part, name) for part in parts))
            for name in ("serve", "rest", "unload", "drop", "forget")
        }
        return Orders(fetch, restore, **sets, specs=specs)  # type: ignore[arg-type]

    @property
    def building(self) -> set[str]:
        """The indexes that the worker has work to do for."""
        return {index for index, _ in (*self.fetch, *self.restore, *self.serve)}


@dataclass(frozen=True)
class Holding:
    """What one worker has of one index."""

    #: The shards on its disk, and those that are loaded.
    held: frozenset[int] = frozenset()
    serving: frozenset[int] = frozenset()
    device: Device | None = None
    #: Whether some loaded rows have found no room on the GPU.
    streams: bool = False
    #: The queries that each path has answered.
    answered: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Demand:
    """What a worker has done for the callers of one index since its last report."""

    #: Seconds that whole copies would have saved on them, and would save on the rest of their call.
    wasted: float = 0.0
    ahead: float = 0.0
    queries: int = 0
    writes: int = 0


@dataclass(frozen=True)
class Room:
    """Space of one kind that a worker could fill with cached copies, in bytes."""

    #: Workers with the same pool, such as one GPU or disk, share it.
    pool: str
    free: int
    total: int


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
    #: By index; None for one of which nothing is left.
    holdings: Mapping[str, Holding | None] = field(default_factory=dict)
    #: Whether `holdings` has only what has changed since the report that the orders quoted.
    partial: bool = False
    demand: Mapping[str, Demand] = field(default_factory=dict)
    #: Orders that have failed since the last report, by index.
    failures: Mapping[str, Fault] = field(default_factory=dict)
    #: Set if it is stalled, or its CUDA context is ruined.
    trouble: Fault | None = None
    #: The latest epoch of the names that it knows.
    epoch: int = 0
    #: For ``"disk"``, and for each kind of device.
    room: Mapping[str, Room] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)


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
