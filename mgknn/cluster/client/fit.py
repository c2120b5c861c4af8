"""A fit on a cluster: measure the input, cut it into even shards and see them into place."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import dask
from distributed import Client

from mgknn.arrays import Array
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.protocol import sharding
from mgknn.cluster.protocol.readiness import Readiness, failure
from mgknn.cluster.protocol.spec import Spec
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, WorkerCrashError
from mgknn.inputs import dataset, partitions
from mgknn.inputs.dataset import Description
from mgknn.inputs.matrices import stored_type
from mgknn.inputs.targets import TargetKind
from mgknn.search.metrics import Metric

#: How often shards are sent again after the workers that took them have failed.
_ROUNDS = 5

#: Sends the numbered shards to workers.
Sender = Callable[[Spec, Sequence[int]], None]


class Fit:
    """Owns the rounds of one fit, and abandons the index of each that fails."""

    def __init__(
        self, client: Client, metric: Metric, device: str, replicas: int, deadline: Deadline
    ) -> None:
        self._client, self._deadline = client, deadline
        self._metric, self._device, self._replicas = metric, device, replicas

    def run(self, X: Any, y: Any, kind: TargetKind | None) -> tuple[Description, RemoteShards]:
        for _ in range(_ROUNDS):
            shards = RemoteShards(self._client, self._deadline)
            try:
                return self._load(shards, X, y, kind), shards
            except partitions.InputChanged:
                shards.abandon()
            except BaseException:
                shards.abandon()
                raise
        raise ClusterError(
            "Workers kept failing during the fit, and the input differs each time that it is "
            "computed. Write it to files first, and fit from those."
        )

    def _load(self, shards: RemoteShards, X: Any, y: Any, kind: TargetKind | None) -> Description:
        deadline = self._deadline
        # Data in memory is checked before any wait for workers.
        lazy_X, lazy_y = partitions.is_lazy(X), kind is not None and partitions.is_lazy(y)
        source = None if lazy_X or lazy_y else self._from_memory(shards, X, y, kind)
        n_workers = reserve(shards, deadline)

        def plan(described: Description) -> Spec:
            place = self._device, self._replicas, n_workers
            return sharding.plan(shards.id, self._metric, described, *place)

        if lazy_X:
            # Computing the input may already be more than the workers can bear.
            if declared := _declared(X):
                shards.call_catalog("admit", plan(declared), deadline=deadline)
            source = self._from_workers(shards, X, y, kind)
        described, send = source or self._from_memory(
            shards, X, shards.compute([y], deadline)[0], kind
        )
        shards.define(spec := plan(described), deadline)
        missing: Sequence[int] = range(spec.n_shards)
        for _ in range(_ROUNDS):
            send(spec, missing)
            if not (missing := await_shards(shards, deadline)):
                return described
        raise WorkerCrashError(
            f"The workers that took shards {', '.join(map(str, missing))} failed {_ROUNDS} times "
            "during the fit. See their logs for the cause, and their memory limits."
        )

    def _from_memory(
        self, shards: RemoteShards, X: Any, y: Any, kind: TargetKind | None
    ) -> tuple[Description, Sender]:
        described, block = dataset.in_memory(X, y, kind)

        def send(spec: Spec, numbers: Sequence[int]) -> None:
            shards.rows.store({n: block[slice(*spec.span(n))] for n in numbers}, self._deadline)

        return described, send

    def _from_workers(
        self, shards: RemoteShards, X: Any, y: Any, kind: TargetKind | None
    ) -> tuple[Description, Sender]:
        """Only the partitions' surveys come to this process."""
        xs, ys = partitions.checked(X, y, kind)
        held = list(self._client.persist([*xs, *ys], optimize_graph=False))
        survey = dask.delayed(operator.attrgetter("survey"), name="mgknn-survey", pure=False)
        surveys = shards.compute([survey(partition) for partition in held], self._deadline)
        sides = [slice(len(xs)), slice(len(xs), None)]
        described = partitions.describe(surveys[sides[0]], surveys[sides[1]], kind)
        cut = dask.delayed(partitions.cut, name="mgknn-cut", pure=False)
        store = dask.delayed(_store, name="mgknn-store", pure=False)

        def pieces(side: slice, span: tuple[int, int]) -> list[Any]:
            parts, known = held[side], surveys[side]
            overlaps = partitions.overlaps([each.shape[0] for each in known], *span)
            return [cut(parts[i], rows, known[i].fingerprint) for i, rows in overlaps]

        def send(spec: Spec, numbers: Sequence[int]) -> None:
            job = _Job(shards.rows, described)
            tasks = [
                store(job, n, *(pieces(side, spec.span(n)) for side in sides)) for n in numbers
            ]
            shards.compute(tasks, self._deadline)

        return described, send


def _declared(X: Any) -> Description | None:
    """What a Dask array says of itself, if that is enough to tell the room that it needs."""
    shape: Any = X.shape if hasattr(type(X), "chunks") else ()
    if len(shape) != 2 or not all(length > 0 for length in shape) or X.dtype.kind not in "biuf":
        return None
    return Description((shape[0],), shape[1], stored_type(X.dtype, "X"), None)


class _Job:
    """What every shard's task needs, in a form that Dask does not look into. It owns nothing."""

    def __init__(self, rows: RemoteRows, described: Description) -> None:
        self.rows, self.described = rows, described


def _store(job: _Job, shard: int, xs: list[Array], ys: list[Array]) -> None:
    job.rows.store({shard: partitions.assemble(job.described, xs, ys)}, Deadline(None))


def reserve(shards: RemoteShards, deadline: Deadline) -> int:
    """Wait for workers, and count them."""
    limits = shards.link.refresh()
    n_workers = shards.call_catalog(
        "reserve", shards.id, shards.client.id, limits, deadline=deadline
    )
    if isinstance(n_workers, Readiness):
        raise failure(n_workers, limits)
    return int(n_workers)


def compute(client: Client, collections: list[Any], deadline: Deadline) -> list[Any]:
    """With the care that a fit takes, but for no index."""
    shards = RemoteShards(client, deadline)
    try:
        reserve(shards, deadline)
        return shards.compute(collections, deadline)
    finally:
        shards.abandon()


def await_shards(shards: RemoteShards, deadline: Deadline) -> tuple[int, ...]:
    """Wait until the index is in place, or return the shards that have to be sent again."""
    state: Readiness = shards.call_catalog(
        "ready", shards.id, shards.link.limits, deadline=deadline
    )
    if state.fault:
        raise failure(state, shards.link.limits)
    for warning in state.warnings:
        warnings.warn(warning, RuntimeWarning, stacklevel=2)
    return state.missing
