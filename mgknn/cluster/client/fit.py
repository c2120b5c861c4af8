"""A fit on a cluster: measure the input, cut it into even shards and see them into place."""

from __future__ import annotations

import operator
import uuid
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import dask
import numpy as np
from distributed import Client

from mgknn.arrays import to_host
from mgknn.cluster.client.handle import RemoteShards
from mgknn.cluster.client.rows import RemoteRows
from mgknn.cluster.protocol import sharding
from mgknn.cluster.protocol.readiness import Readiness, failure
from mgknn.cluster.protocol.spec import Spec
from mgknn.deadline import Deadline
from mgknn.errors import ClusterError, WorkerCrashError
from mgknn.inputs import dataset, partitions
from mgknn.inputs.dataset import Description
from mgknn.inputs.lazy import header
from mgknn.inputs.matrices import stored_type
from mgknn.inputs.partitions import Partition, Sides, Wanted, is_lazy
from mgknn.inputs.sparse import is_sparse_matrix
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

    def run(
        self,
        X: Any,
        y: Any,
        kind: TargetKind | None,
        *,
        ids: Any = None,
        attributes: Any = None,
        dtype: Any = None,
        schema: Any = None,
        sparse: bool = False,
    ) -> tuple[Description, RemoteShards]:
        """`dtype`, `schema` and `sparse` are those of the index, if the rows are written to one."""
        given = Sides(X, y, ids, attributes)
        wanted = Wanted(kind, dtype, schema, sparse=sparse, **self._metric.input_options)
        for _ in range(_ROUNDS):
            shards = RemoteShards(self._client, self._deadline)
            try:
                return self._load(shards, given, wanted), shards
            except partitions.InputChanged:
                shards.abandon()
            except BaseException:
                shards.abandon()
                raise
        raise ClusterError(
            "Workers kept failing during the fit, and the input differs each time that it is "
            "computed. Write it to files first, and fit from those."
        )

    def _load(self, shards: RemoteShards, given: Sides, wanted: Wanted) -> Description:
        deadline = self._deadline
        given = given if wanted.kind else given._replace(y=None)
        # Data in memory is checked before any wait for workers.
        source = None if any(map(is_lazy, given)) else self._from_memory(shards, given, wanted)
        n_workers = reserve(shards, deadline)

        def plan(described: Description) -> Spec:
            place = self._device, self._replicas, n_workers
            return sharding.plan(shards.id, self._metric, described, *place)

        if is_lazy(given.X) or is_lazy(given.attributes):
            # Computing the input may already be more than the workers can bear.
            if not wanted.sparse and (declared := _declared(given.X, wanted)):
                shards.call_catalog("admit", plan(declared), deadline=deadline)
            source = self._from_workers(shards, given, wanted)
        described, send = source or self._from_memory(shards, given, wanted)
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
        self, shards: RemoteShards, given: Sides, wanted: Wanted
    ) -> tuple[Description, Sender]:
        """A lazy y or lazy ids are small beside the rows, so they come to this process."""
        X, y, ids, attributes = given
        compute = partial(shards.compute, deadline=self._deadline)
        rest = {"ids": ids, "attributes": attributes, "sparse": wanted.sparse}
        rest |= {"dtype": wanted.dtype, "schema": wanted.schema, **self._metric.input_options}
        if is_lazy(ids):
            described, block = partitions.gather(X, y, wanted.kind, compute, **rest)
        else:
            y = compute([y])[0] if is_lazy(y) else y
            described, block = dataset.in_memory(X, y, wanted.kind, **rest)

        def send(spec: Spec, numbers: Sequence[int]) -> None:
            shards.rows.store({n: block[slice(*spec.span(n))] for n in numbers}, self._deadline)

        return described, send

    def _from_workers(
        self, shards: RemoteShards, given: Sides, wanted: Wanted
    ) -> tuple[Description, Sender]:
        """Only the partitions' surveys come to this process."""
        compute = partial(shards.compute, deadline=self._deadline)
        parts = partitions.checked(given, wanted).map(_in_graph)
        held = parts.together(partial(self._client.persist, optimize_graph=False))
        survey = dask.delayed(operator.attrgetter("survey"), name="mgknn-survey", pure=False)
        surveys = held.map(survey).together(compute)
        described = partitions.describe(surveys, wanted)
        cut = dask.delayed(partitions.cut, name="mgknn-cut", pure=False)
        store = dask.delayed(_store, name="mgknn-store", pure=False)

        def pieces(side: int, span: tuple[int, int]) -> list[Any]:
            parts, known = held[side], surveys[side]
            overlaps = partitions.overlaps([each.shape[0] for each in known], *span)
            return [cut(parts[i], rows, known[i].fingerprint) for i, rows in overlaps]

        def send(spec: Spec, numbers: Sequence[int]) -> None:
            job, sides = _Job(shards.rows, described), range(len(held))
            compute([store(job, n, *(pieces(s, spec.span(n)) for s in sides)) for n in numbers])

        if held.ids:
            check = dask.delayed(partitions.check_unique, name="mgknn-unique", pure=False)
            ids = pieces(Sides._fields.index("ids"), (0, described.n_rows))
            compute([check(ids, described.schema)])
        return described, send


def _in_graph(part: Any) -> Any:
    if is_lazy(part):
        return part
    part = Partition(to_host(part.values), part.survey)
    return dask.delayed(part, name=f"mgknn-given-{uuid.uuid4().hex}", traverse=False)


def _declared(X: Any, wanted: Wanted) -> Description | None:
    """What a Dask array says of itself, if that is enough to tell the room that it needs."""
    shape: Any = X.shape if hasattr(type(X), "numblocks") else ()
    if len(shape) != 2 or not all(length > 0 for length in shape) or X.dtype.kind not in "biuf":
        return None
    if is_sparse_matrix(header(X)):
        return None
    dtype = X.dtype if wanted.dtype is None else np.dtype(wanted.dtype)
    dtype = stored_type(dtype, "X", wanted.integers)
    return Description((shape[0],), shape[1], dtype, None)


class _Job:
    """What every shard's task needs, in a form that Dask does not look into. It owns nothing."""

    def __init__(self, rows: RemoteRows, described: Description) -> None:
        self.rows, self.described = rows, described


def _store(job: _Job, shard: int, *pieces: list[Any]) -> None:
    job.rows.store({shard: partitions.assemble(job.described, Sides(*pieces))}, Deadline(None))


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
