"""Changes to how a scheduler, a worker or a cluster behaves. Each is to that one object."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager
from functools import partial, wraps
from typing import Any

from distributed import LocalCluster, Nanny
from distributed.core import Status
from distributed.deploy.cluster import Cluster


def keep_workers(scheduler: Any, least: Callable[[], int]) -> None:
    """Have an adaptive cluster aim at no fewer workers than that; Dask counts only tasks."""
    original = scheduler.adaptive_target

    @wraps(original)
    def target(*arguments: Any, **keywords: Any) -> int:
        return max(int(original(*arguments, **keywords)), least())

    scheduler.adaptive_target = scheduler.handlers["adaptive_target"] = target


def forget_dead_workers(scheduler: Any) -> None:
    """Dask's work stealing keeps the state of every worker that it has seen, under a count of 0."""
    if stealing := scheduler.extensions.get("stealing"):
        for counts in stealing.in_flight_tasks, stealing.in_flight_occupancy:
            for worker in [worker for worker, count in counts.items() if not count]:
                del counts[worker]


def surround_users_calls(worker: Any, around: Callable[[], AbstractContextManager[None]]) -> None:
    """Have ``client.run`` and actors' methods enter `around` on this worker; plugins hear only
    of tasks."""

    def surrounded(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)  # Dask reads the signature to see whether it takes the comm.
        async def handle(*comm: Any, **message: Any) -> Any:
            with around():
                return await original(*comm, **message)

        return handle

    for op in ("run", "actor_execute"):
        worker.handlers[op] = surrounded(worker.handlers[op])


def surround_retirement(
    scheduler: Any, before: Callable[[str], Awaitable[None]], called_off: Callable[[str], None]
) -> None:
    """Await ``before(address)`` ahead of retiring a worker; Dask has no hook for that."""
    original = scheduler._track_retire_worker

    async def track(ws: Any, *arguments: Any, **keywords: Any) -> Any:
        await before(ws.address)
        outcome = await original(ws, *arguments, **keywords)
        if outcome[1] != "OK":
            called_off(ws.address)
        return outcome

    scheduler._track_retire_worker = track


def spare_restarting_workers(scheduler: Any) -> None:
    """Stop a ``LocalCluster`` around `scheduler` from closing a nanny that is still at work.

    It does that to a nanny which has no worker 15 s after losing one, be it from a slow start or
    a second crash, and the nanny's copies would go with it.
    """
    for cluster in list(LocalCluster._instances):
        if isinstance(cluster, LocalCluster) and cluster.scheduler is scheduler:
            cluster._update_worker_status = partial(_note_status, cluster)  # type: ignore[method-assign]


def _note_status(cluster: Any, op: str, address: Any) -> None:
    name = cluster.scheduler_info["workers"][address]["name"] if op == "remove" else None
    nanny = cluster.workers.get(name)
    if not isinstance(nanny, Nanny):
        type(cluster)._update_worker_status(cluster, op, address)
        return

    def forget_if_closed() -> None:
        if nanny.status == Status.closed and cluster.workers.get(name) is nanny:
            del cluster.workers[name]

    asyncio.get_running_loop().call_later(15, forget_if_closed)
    Cluster._update_worker_status(cluster, op, address)
