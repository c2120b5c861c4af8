"""The workers as the catalog knows them. No clock, no I/O."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from mgknn.cluster.protocol.faults import Fault
from mgknn.cluster.protocol.messages import Holding, Room, Usage

_NOTHING = Holding()


@dataclass(eq=False)
class Member:
    """A nanny and its successive workers, which inherit each other's copies; or a lone worker.

    It owns what that worker last reported. Only `ClusterState` changes it.
    """

    key: str
    host: str
    nanny: str | None
    #: The worker's address; None between a worker and its replacement.
    address: str | None = None
    #: When it stopped being usable; None while it is.
    down_since: float | None = None
    trouble: Fault | None = None
    #: The worker whose eviction has been announced, until it returns.
    evicted: str | None = None
    leaving: bool = False
    #: Its clock at its last report, and ours when that was asked for and when it came.
    stamp: float = 0.0
    asked: float = 0.0
    heard: float = float("-inf")
    holdings: dict[str, Holding] = field(default_factory=dict)
    #: The indexes of which some rows have found no room on its GPU.
    streams: set[str] = field(default_factory=set)
    epoch: int = 0
    room: Mapping[str, Room] = field(default_factory=dict)
    usage: Usage = field(default_factory=Usage)
    #: When a caller last got no answer from it, and when it last gave up a cached copy.
    suspected: float = 0.0
    relieved: float = float("-inf")
    #: The indexes that it has been told to load or copy some of, and has yet to report done.
    building: set[str] = field(default_factory=set)
    #: The indexes for which it may have orders. Nothing is worked out for the others.
    unsettled: set[str] = field(default_factory=set)

    @property
    def up(self) -> bool:
        return self.down_since is None

    @property
    def suspect(self) -> bool:
        return self.suspected > self.asked

    @property
    def state(self) -> str:
        if self.up:
            return "leaving" if self.leaving else "up"
        return "restarting" if not self.address else "unresponsive" if self.trouble else "joining"

    def holding(self, index: str) -> Holding:
        return self.holdings.get(index, _NOTHING)

    def keeps_its_place(self, now: float, patience: float) -> bool:
        """One that is down does for a while, which spares a prompt restart any copying."""
        return not self.leaving and (self.down_since is None or now < self.down_since + patience)


Members = Mapping[str, Member]
