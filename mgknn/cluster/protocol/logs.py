"""What callers, the catalog and workers tell each other of an index that changes.

These are values: they own nothing, and never change.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mgknn.cluster.protocol.spec import Spec
from mgknn.filters.tree import Filter
from mgknn.live.snapshot import Summary
from mgknn.settings import Limits
from mgknn.storage.contents import Header
from mgknn.storage.versions import Version

#: Seconds for which the handle that made a shared index may believe that nobody has written to it.
UNWRITTEN_FOR = 0.25


def log_id(index: str) -> str:
    """Of the index that changes, which a fitted one becomes with its first write."""
    return f"{index}-log"


class Sharded(NamedTuple):
    """A large segment, which is cut into shards and placed as any index is."""

    start: int
    stop: int
    spec: Spec


@dataclass(frozen=True)
class Head:
    """A version, by the names of its parts."""

    summary: Summary
    serial: int
    stamp: str
    sharded: tuple[Sharded, ...]
    #: Each small segment's first position and name. A worker that searches them has them all.
    small: tuple[tuple[int, str], ...] = ()
    #: The runs of deleted positions.
    deleted: tuple[str, ...] = ()

    @property
    def small_rows(self) -> int:
        """In the small segments, less the version's deleted ones."""
        return max(0, self.summary.n_rows - sum(each.spec.n_rows for each in self.sharded))


@dataclass(frozen=True)
class Scope:
    """Which rows a batch sees. A worker fetches from the writer what it lacks of them."""

    index: str
    serial: int
    where: Filter | None
    deleted: tuple[str, ...]
    small: tuple[tuple[int, str], ...]
    #: The first position of the segment that the batch goes to.
    start: int
    #: True for one of a version's segments, with whose first shard the small ones are searched.
    leads: bool
    #: Roughly how many rows that adds to the search.
    small_rows: int


@dataclass(frozen=True)
class Appointment:
    """The catalog's word that a worker is an index's writer, until there is a later `epoch`."""

    spec: Spec
    header: Header
    epoch: int
    limits: Limits
    #: The large segments that are in place, by name.
    sharded: Mapping[str, Spec]
    #: Whether there has been a writer before.
    resuming: bool
    #: What the first writer of an index with no folder starts from.
    first: Version | None
