"""Making an index from the user's rows, here or on a cluster."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from mgknn import arrow
from mgknn.cluster.client import connect, files, fit
from mgknn.deadline import Deadline
from mgknn.errors import OF_ESTIMATOR
from mgknn.index.base import IndexBase, checked_count
from mgknn.index.local import LocalShards, compute_beside
from mgknn.index.shards import Shards
from mgknn.inputs import bits, dataset, partitions, tables
from mgknn.inputs.dataset import Description
from mgknn.inputs.lazy import header, is_lazy, lazy_matrix, warn_of_separate_shuffles
from mgknn.inputs.matrices import stored_type
from mgknn.inputs.sparse import check_columns, is_sparse_matrix
from mgknn.inputs.targets import TargetKind
from mgknn.inputs.tensors import in_gpu_memory
from mgknn.progress import Progress
from mgknn.search import devices
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.search.sparse_rows import is_sparse
from mgknn.storage.contents import Header
from mgknn.storage.folder import Folder, absolute
from mgknn.storage.log import FolderLog
from mgknn.storage.versions import new_name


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
        *,
        refusal: str | None = OF_ESTIMATOR,
        **columns: Any,
    ) -> Self:
        """`columns` are the ids and the attributes."""
        devices.check_choice(device)
        replicas = checked_count(replicas, "replicas")
        lazy, names = is_lazy(X), tables.column_names(header(X))
        metric = bits.metric_for(X, metric)
        if is_sparse(X := prepared(X, y=y, **columns)) or is_sparse_matrix(header(X)):
            metric.check_sparse()
        X = bits.as_rows(X, metric)
        # Where the width is known, spare the workers a fit that they would refuse.
        shape: Any = () if tables.may_hold_embedding(X) else getattr(X, "shape", ())
        if len(shape) == 2 and shape[1] > 0:
            metric.check_width(shape[1])
        shards: Shards
        with Progress(timeout, "mgknn fit") as deadline:
            if (client := connect.resolve(client, deadline, use_current=lazy)) is not None:
                fitting = fit.Fit(client, metric, device, replicas, deadline)
                described, shards = fitting.run(X, y, kind, **columns)
            else:
                described, block = gathered(X, y, kind, deadline, **metric.input_options, **columns)
                shards = LocalShards(block, metric, device)
                shards.rows.open(deadline, copy=True)
        self = cls._around(
            shards, Header(metric, described, lazy, refusal=refusal), device, timeout
        )
        self._columns, self._on_gpu = names, in_gpu_memory(header(X))
        return self

    @classmethod
    def _create(
        cls,
        width: int,
        metric: Metric,
        dtype: Any,
        sparse: bool,
        path: object,
        client: Any,
        device: str,
        replicas: int,
        timeout: float | None,
    ) -> Self:
        devices.check_choice(device)
        metric.check_width(width := checked_count(width, "width"))
        dtype = np.dtype(np.uint8 if metric.packed else dtype)
        if dtype.kind == "b" and metric.takes_bits:
            metric, width, dtype = metric.of_booleans(width), -(-width // 8), np.dtype(np.uint8)
        if stored_type(dtype, "The index", metric.keeps_integers) != dtype:
            raise ValueError(
                f"dtype must be a float or an integer of up to 32 bits, or 64 under hamming, "
                f"or bool under a metric of bits, not {dtype}."
            )
        if sparse:
            metric.check_sparse("the index")
            check_columns(width, "the index")
        described = Description((0,), width, dtype, None, stored=0 if sparse else None)
        empty = Header(metric, described, changing=True, refusal=None)
        replicas, deadline = checked_count(replicas, "replicas"), Deadline(timeout)
        # Whatever is wrong with the place shows before the folder is made.
        if (cluster := connect.resolve(client, deadline)) is None:
            devices.select(device)
        folder = None if path is None else Folder(absolute(path))
        log = folder and FolderLog.create(folder, empty, new_name())
        shards: Shards
        if cluster is not None:
            shards = files.open_log(cluster, empty, folder, device, replicas, deadline)
        else:
            shards = (
                LocalShards.over(log, device, deadline)
                if log
                else LocalShards(None, metric, device)
            )
        return cls._around(shards, empty, device, timeout)


def prepared(X: Any, y: Any = None, **columns: Any) -> Any:
    """X as a fit takes it, beside what else has a value for each of its rows."""
    warn_of_separate_shuffles(X, y)
    alone = not any(map(is_lazy, (y, *columns.values())))
    return lazy_matrix(X, alone=alone) if is_lazy(X) else X


def gathered(
    X: Any, y: Any, kind: TargetKind | None, deadline: Deadline, **columns: Any
) -> tuple[Description, Block]:
    """All of a `prepared` input, in this process. Only its rows may be the caller's own."""
    if sources := [each for each in (X, *columns.values()) if is_lazy(each)]:
        compute = partial(compute_beside, sources=sources, deadline=deadline)
        described, block = partitions.gather(X, y, kind, compute, **columns)
    else:
        y = compute_beside([y], [y], deadline)[0] if is_lazy(y) else y
        described, block = dataset.in_memory(X, y, kind, **columns)
    return described, replace(block, table=arrow.copied(block.table))
