"""How a fit or a load stands, and what its caller is told."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from mgknn.cluster.protocol.faults import Fault, Kind
from mgknn.errors import ClusterError, WorkerCrashError
from mgknn.settings import Limits

PAUSED = (
    "It is so near its memory limit that Dask has paused it, and runs no task there, such as a "
    "lazy result's. Raise the limit, add workers, or close an index."
)


@dataclass(frozen=True)
class Readiness:
    """How a fit stands once there is nothing more to wait for."""

    #: Shards that have to be sent again.
    missing: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()
    #: Why no worker can take the index.
    fault: Fault | None = None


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


@dataclass(frozen=True)
class Outage:
    """Whether the cluster is fit to run Dask tasks."""

    #: Whether a healthy worker could run some.
    able: bool
    paused: list[str]
    #: What is wrong with a worker that is not up.
    trouble: Fault | None
    #: The caller's tasks that such workers have been given.
    held_up: set[Any]
