"""How an index's rows are cut into shards. Pure."""

from __future__ import annotations

import math
from dataclasses import replace

from mgknn import settings
from mgknn.cluster.protocol.spec import Column, Spec
from mgknn.inputs.dataset import TARGET, Description
from mgknn.search.metrics import Metric
from mgknn.storage.contents import Contents, Excerpt, Header

#: With two, a lost worker's load is shared out, and a new worker finds some to take.
LEAST_SHARDS_A_WORKER = 2


def plan(
    index: str, metric: Metric, described: Description, device: str, replicas: int, n_workers: int
) -> Spec:
    if described.sparse:
        metric.check_sparse()
    rows, targets = Column((described.width,), described.dtype, described.stored), described.targets
    payload = {} if targets is None else {TARGET: Column(targets.shape, targets.dtype)}
    each = math.ceil(described.n_rows * rows.nbytes / n_workers / settings.size("shard-size"))
    n_shards = min(described.n_rows, n_workers * max(LEAST_SHARDS_A_WORKER, each))
    return Spec(
        index, metric, metric.device(device), replicas, described.n_rows, n_shards, rows, payload
    )


def plan_contents(
    index: str, contents: Contents, device: str, replicas: int, n_workers: int
) -> Spec:
    header = contents.header
    spec = plan(index, header.metric, header.described, device, replicas, n_workers)
    return replace(spec, origin=contents.url)


def plan_log(index: str, header: Header, device: str, replicas: int, folder: str = "") -> Spec:
    """For an index that changes, whose rows are in segments."""
    none = replace(header.described, sizes=(0,))
    return replace(plan(index, header.metric, none, device, replicas, 1), origin=folder)


def excerpts(contents: Contents, spec: Spec) -> list[Excerpt]:
    return [contents.excerpt(*spec.span(shard)) for shard in range(spec.n_shards)]
