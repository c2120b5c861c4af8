"""What a writer needs of the place where it runs: a caller's process, or a worker."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from mgknn.live.snapshot import Snapshot
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.storage.log import FolderLog
from mgknn.storage.versions import Segment, Version


@dataclass(frozen=True)
class State:
    """A version, and for each of its segments what the host gave to keep those rows alive."""

    version: Version
    rows: Mapping[str, Any]

    def advanced(self, version: Version, new: Mapping[str, Any]) -> State:
        rows = {**self.rows, **new}
        return State(version, {segment.name: rows[segment.name] for segment in version.segments})


class Host(Protocol):
    #: If the index has a folder.
    log: FolderLog | None

    def start(self, phase: str, job: Callable[[Monitor], None], delay: float = 0) -> None:
        """Run the job in the background."""

    def snapshot(self, state: State) -> Snapshot: ...

    def hold(self, segment: Segment, blocks: Iterable[Block], monitor: Monitor) -> Any:
        """Take in all of a new segment's rows, so that they can be searched."""

    def commit(self, state: State, monitor: Monitor) -> str:
        """Make it durable. Returns its stamp, or that of an earlier attempt which came first."""

    def tidy(self, kept: Sequence[Version], monitor: Monitor) -> bool:
        """Free what neither a caller nor these need, of which the first is the present version.

        Returns whether there will be more to free.
        """
