"""How many fitted rows each class has. The labels are counted where they are."""

from __future__ import annotations

from functools import partial

import numpy as np

from mgknn.arrays import Array, to_host
from mgknn.index import Index
from mgknn.index.self_join import tasks_over_rows
from mgknn.index.shards import Rows
from mgknn.inputs.dataset import TARGET
from mgknn.inputs.targets import Labels
from mgknn.progress import Progress


def class_counts(index: Index, timeout: float | None) -> list[Array]:
    """One array for each output. The rows are read once for an index, or for an edition."""
    if "class counts" not in index._memo:
        shards, labels = index._open(), index._described.targets
        assert isinstance(labels, Labels)
        count = partial(_count, shards.rows, [len(classes) for classes in labels.classes])
        with Progress(timeout, "mgknn fit") as progress:
            counts = shards.compute(tasks_over_rows(count, index._described), progress)
        index._memo["class counts"] = [sum(parts) for parts in zip(*counts, strict=True)]
    return list(index._memo["class counts"])


def _count(rows: Rows, sizes: list[int], start: int, stop: int) -> list[Array]:
    codes = to_host(rows.read(start, stop, Progress(None)).payload[TARGET])
    return [np.bincount(column, minlength=n) for column, n in zip(codes.T, sizes, strict=True)]
