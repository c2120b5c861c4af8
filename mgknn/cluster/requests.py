"""A batch of queries, as it goes from a caller to a coordinator and on to the other workers."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from mgknn.arrays import Array
from mgknn.cluster.messages import Spec
from mgknn.search.goals import Goal, Nearest
from mgknn.settings import Limits


@dataclass(frozen=True)
class Query:
    spec: Spec
    queries: Array
    goal: Goal[Any]
    limits: Limits
    #: Only a first attempt sends device buffers, since their receiver may have no room for them.
    first: bool = False
    #: The workers of the NCCL group to try, its leader first.
    members: tuple[str, ...] = ()

    def of(self, queries: Array) -> Query:
        return replace(self, queries=queries)

    @property
    def joinable(self) -> bool:
        """Whether it may share a batch. A retry may be poison, and a radius search be refused."""
        count, size = len(self.queries), self.queries.nbytes
        small = count <= 64 and count * self.reply_bytes <= 2**16 and size <= count * 2**17
        return small and self.first and not self.members and isinstance(self.goal, Nearest)

    @property
    def reply_bytes(self) -> int:
        """For one query."""
        return reply_bytes(self.spec, self.goal)


def reply_bytes(spec: Spec, goal: Goal[Any]) -> int:
    return goal.per_query * (16 + spec.row_bytes - spec.rows.nbytes)


@dataclass(frozen=True)
class Partial:
    """What the goal found within the named shards."""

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
