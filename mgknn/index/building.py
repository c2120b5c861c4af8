"""Making an index from the user's rows, here or on a cluster."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

from mgknn.cluster.client import connect, fit
from mgknn.index.base import IndexBase, checked_count
from mgknn.index.local import LocalShards, compute_beside, compute_here
from mgknn.inputs import dataset, partitions, tables
from mgknn.inputs.lazy import header, is_lazy, lazy_matrix, warn_of_separate_shuffles
from mgknn.inputs.targets import TargetKind
from mgknn.inputs.tensors import in_gpu_memory
from mgknn.progress import Progress
from mgknn.search import devices
from mgknn.search.metrics import Metric


class BuildingMixin(IndexBase):
    @classmethod
    def _build(
        cls,
        X: Any,
        y: Any,
        kind: TargetKind | None,
        metric: Metric,
        client: Any,
        device: str,
        replicas: int,
        timeout: float | None,
    ) -> Self:
        devices.check_choice(device)
        replicas = checked_count(replicas, "replicas")
        self = cls.__new__(cls)
        self._metric, self._device, self._timeout = metric, device, timeout
        self._lazy, self._columns = is_lazy(X), tables.column_names(header(X))
        warn_of_separate_shuffles(X, y)
        X = lazy_matrix(X, alone=not is_lazy(y)) if self._lazy else X
        self._on_gpu = in_gpu_memory(header(X))
        # Where the width is known, spare the workers a fit that they would refuse.
        shape: Any = () if tables.may_hold_embedding(X) else getattr(X, "shape", ())
        if len(shape) == 2 and shape[1] > 0:
            metric.check_width(shape[1])
        with Progress(timeout, "mgknn fit") as deadline:
            client = connect.resolve(client, deadline, use_current=self._lazy)
            if client is not None:
                fitting = fit.Fit(client, metric, device, replicas, deadline)
                self._described, self._shards = fitting.run(X, y, kind)
                return self
            if self._lazy:
                self._described, block = partitions.gather(
                    X, y, kind, partial(compute_here, deadline=deadline)
                )
            else:
                y = compute_beside([y], [y], deadline)[0] if is_lazy(y) else y
                self._described, block = dataset.in_memory(X, y, kind)
            self._shards = shards = LocalShards(block, metric, device)
            shards.open(deadline, copy=True)
        return self
