"""``mgknn search``, in bounded memory however many rows and queries there are."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from distributed import Client

from mgknn import settings
from mgknn.arrays import Array
from mgknn.arrow import ID
from mgknn.cli.results import Batch
from mgknn.cluster.client import files
from mgknn.deadline import Deadline
from mgknn.index.searching import result_columns
from mgknn.search import devices, driver
from mgknn.search.engine import open_searcher
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest
from mgknn.search.searcher import Searcher
from mgknn.storage.contents import Contents, regrouped

Search = Callable[[Array, Nearest], Neighbors]


def batches(
    rows: Contents, queries: Contents, k: int, client: Client | None, device: str
) -> Iterator[Batch]:
    n_rows, n_queries = rows.header.described.n_rows, queries.header.described.n_rows
    if k > n_rows:
        raise ValueError(f"-k is {k}, but {rows.url} has only {n_rows} rows.")
    # A neighbour takes its key, position and id, and as a Python string some more.
    neighbor_bytes = 64 + sum(column.nbytes for column in rows.header.empty(1).payload.values())
    ids = _ids(rows)
    start, blocks = 0, queries.excerpt(0, n_queries).blocks(Monitor())
    with _on_cluster(rows, client, device) if client else _here(rows, device) as search:
        for block in regrouped(blocks, k * neighbor_bytes):
            found = search(block.rows, Nearest(k))
            for row, _ in np.argwhere(~np.isfinite(found.keys))[:1]:
                raise ValueError(
                    f"The distances for row {start + row} of {queries.url} overflow float64. "
                    "Scale the data down."
                )
            products = rows.header.metric.name == "inner_product"
            columns = result_columns(products, False, found)
            batch = dict(zip(("distances", "positions", "ids"), columns, strict=False))
            if ids is not None:
                batch["ids"] = ids[batch["positions"]]
            if block.table is not None:
                batch["query_ids"] = block.table[ID].to_numpy()
            yield batch
            start += len(block)


def _ids(rows: Contents) -> Array | None:
    if (known := rows.header.described).schema is None or ID not in known.schema.names:
        return None
    blocks = rows.excerpt(0, known.n_rows).blocks(Monitor())
    return np.concatenate([block.table[ID].to_numpy() for block in blocks])


@contextmanager
def _on_cluster(rows: Contents, client: Client, device: str) -> Iterator[Search]:
    # One copy is enough, since a lost shard is read from the files again.
    shards = files.load(client, rows, device, 1, Deadline(None))
    try:
        yield lambda queries, query_type: shards.rows.search(queries, query_type, Deadline(None))
    finally:
        shards.close()


@contextmanager
def _here(rows: Contents, choice: str) -> Iterator[Search]:
    """One shard's worth of the rows is in memory at a time."""
    device, monitor, n_rows = devices.select(choice), Monitor(), rows.header.described.n_rows
    if device.warning:
        warnings.warn(device.warning, RuntimeWarning, stacklevel=2)
    starts = range(0, n_rows, max(1, settings.size("shard-size") // rows.header.row_bytes))
    latest: dict[int, Searcher] = {}

    def search(queries: Array, query_type: Nearest) -> Neighbors:
        best: list[Neighbors] = []
        # Begins with the shard that the last batch ended on.
        for start in sorted(starts, key=lambda start: start not in latest):
            if start not in latest:
                latest.clear()
                block = rows.read(start, min(start + starts.step, n_rows), monitor)
                latest[start] = open_searcher(
                    block, rows.header.metric, device, monitor, copy=False
                )
                del block
            best = [
                query_type.merge(
                    [*best, query_type.search(latest[start], queries, monitor).shifted(start)]
                )
            ]
        return best[0]

    try:
        yield search
    finally:
        latest.clear()
        driver.release_memory()
