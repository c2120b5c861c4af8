"""Reading back an index that takes no writes."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.index import lazy
from mgknn.index.base import IndexBase
from mgknn.index.local import LocalShards
from mgknn.index.self_join import tasks_over_rows
from mgknn.index.shards import Rows
from mgknn.inputs import bits
from mgknn.inputs.dataset import TARGET
from mgknn.progress import Progress


def rows_of(index: IndexBase, timeout: float | None) -> Any:
    """As a Dask array if they were fitted as one on a cluster, and else in memory."""
    shards, described = index._open(), index._described
    if index._lazy and not isinstance(shards, LocalShards):
        return bits.as_given(lazy.own_rows(shards.rows, described, timeout), index._metric)
    with Progress(timeout, "mgknn fit") as progress:
        rows = shards.rows.read(0, described.n_rows, progress).rows
    return bits.as_given(rows if index._on_gpu else to_host(rows), index._metric)


def targets_of(index: IndexBase, timeout: float | None) -> Array:
    """Each row's entry of y, as it is stored. They are read once for an index, or an edition."""
    if "targets" not in index._memo:
        shards = index._open()
        tasks = tasks_over_rows(partial(_targets, shards.rows), index._described)
        with Progress(timeout, "mgknn fit") as progress:
            index._memo["targets"] = np.concatenate(shards.compute(tasks, progress))
    return index._memo["targets"]


def _targets(rows: Rows, start: int, stop: int) -> Array:
    return to_host(rows.read(start, stop, Progress(None)).payload[TARGET])
