"""What can go wrong with one attempt. Faults travel between processes, and never reach users."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Kind(enum.Enum):
    """The sorts of fault. Each value completes a sentence whose subject is a worker."""

    UNREACHABLE = "could not be reached"
    SILENT = "did not respond"
    # These two befell a worker that had taken the request on.
    CRASHED = "crashed"
    STALLED = "stalled"
    MOVED = "no longer has the shard"
    RAISED = "raised an exception"
    #: Nothing against the worker: the request goes over Dask's comms next.
    UNGROUPED = "dropped out of its NCCL group"
    #: Nothing against the request: it goes by itself next.
    SHARED = "raised an exception on several callers' queries"
    BUSY = "had a full queue"
    #: The caller has to look its route up again; or the name that it attached to.
    REROUTED = "knew a later route"
    RENAMED = "could not vouch for the name"
    #: The request is wrong, and would be wrong anywhere.
    REFUSED = "refused"


@dataclass
class Fault(Exception):
    """One failure: of what sort, on which worker, in which phase, and with which shards."""

    kind: Kind
    worker: str = ""
    phase: str = ""
    shards: tuple[int, ...] = ()
    detail: str = ""

    def __reduce__(self) -> tuple[object, ...]:
        return Fault, (self.kind, self.worker, self.phase, self.shards, self.detail)

    def located(self, worker: str, phase: str = "", shards: tuple[int, ...] = ()) -> Fault:
        """With whatever it does not yet know filled in."""
        where = self.worker or worker, self.phase or phase, self.shards or shards
        return Fault(self.kind, *where, self.detail)

    @property
    def headline(self) -> str:
        shards = f" of shard{'s' * (len(self.shards) > 1)} {', '.join(map(str, self.shards))}"
        phase = f" during {self.phase}{shards * bool(self.shards)}" * bool(self.phase)
        who = f"worker {self.worker}" if self.worker else "a worker"
        return f"{who} {self.kind.value}{phase}"

    @property
    def gist(self) -> str:
        """The last line of the detail, which in a traceback is the exception."""
        return self.detail.strip().rpartition("\n")[2]

    @property
    def cause(self) -> str:
        return f"{self.headline}. {self.gist}" if self.gist else self.headline

    def __str__(self) -> str:
        return f"{self.headline}:\n{self.detail}" if self.detail else self.headline


#: A request's third crashing attempt is its last.
CRASH_BUDGET = 3

#: Seconds between two looks at the route, and the least that a failed attempt is charged.
PAUSE = 0.05
