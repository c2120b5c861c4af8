"""What an index that changes consists of at one time. These are values, and never change."""

from __future__ import annotations

import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mgknn.arrays import Array
from mgknn.storage.shardfiles import SavedShard


def new_name() -> str:
    return uuid.uuid4().hex


@dataclass(frozen=True)
class Segment:
    """Rows in the order of their positions, which lie from `start` up to `stop`.

    If there are fewer rows than that, its table holds their positions. The table need not have
    every attribute of the index.
    """

    name: str
    start: int
    stop: int
    #: Deleted rows count until the segment is merged.
    n_rows: int
    #: Of the rows and their table, roughly.
    nbytes: int
    #: If the index has a folder.
    shards: tuple[SavedShard, ...] = ()


@dataclass(frozen=True)
class Deletions:
    """Ascending int64 positions, at least one. Each is a row of a segment, and in no other run."""

    name: str
    positions: Array = field(compare=False, repr=False)

    def between(self, start: int, stop: int) -> Array:
        return self.positions[slice(*self.positions.searchsorted((start, stop)))]


@dataclass(frozen=True)
class Version:
    """Segments in the order of their positions, and which of their rows are deleted."""

    #: It rises with each commit that changes an answer. This is ``Index.version``.
    number: int = 0
    #: It rises by one with every commit, a merge's too.
    serial: int = 0
    #: Tells it from another attempt at the same `serial`.
    stamp: str = ""
    #: How many positions have been given out.
    n_positions: int = 0
    #: An Arrow schema of the ids and the attributes, if there are any.
    schema: Any = None
    segments: tuple[Segment, ...] = ()
    deleted: tuple[Deletions, ...] = ()
    #: When `number` last rose, in seconds since 1970.
    written: float | None = None
    #: By retry token, the latest writes: each one's serial, first position and count of rows.
    receipts: Mapping[str, tuple[int, int, int]] = field(default_factory=dict)
    #: The latest serial with a write that `receipts` no longer has.
    forgotten: int = -1

    @property
    def n_deleted(self) -> int:
        """Rows that are deleted, but still stored."""
        return sum(len(run.positions) for run in self.deleted)

    @property
    def n_rows(self) -> int:
        return sum(segment.n_rows for segment in self.segments) - self.n_deleted

    def deleted_in(self, segment: Segment) -> Array:
        parts = [run.between(segment.start, segment.stop) for run in self.deleted]
        return np.sort(np.concatenate([np.empty(0, np.int64), *parts]))
