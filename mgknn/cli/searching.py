"""``mgknn search``, in bounded memory however many rows and queries there are."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from distributed import Client

from mgknn import settings
from mgknn.arrays import Array
from mgknn.arrow import ID, POSITION
from mgknn.cli.results import Batch
from mgknn.filters.tree import Filter, evaluate
from mgknn.index.index import Index
from mgknn.index.loading import opened
from mgknn.index.searching import result_columns
from mgknn.inputs import bits
from mgknn.inputs.matrices import stored_type
from mgknn.progress import Progress
from mgknn.search import devices, driver
from mgknn.search.block import Block
from mgknn.search.coded import is_coded
from mgknn.search.engine import open_searcher
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors
from mgknn.search.query_types import Nearest
from mgknn.search.searcher import Searcher
from mgknn.storage.contents import Contents, Header, regrouped

#: A neighbour takes its key and position; and its id, perhaps as a Python string, some more.
_NEIGHBOR_BYTES, _ID_BYTES = 64, 64
#: Says that this part of so many is begun, for one batch of queries.
Begin = Callable[[int, int], None]
Search = Callable[[Array, Nearest, Progress, Begin], Neighbors]


@dataclass(frozen=True)
class SearchJob:
    queries: Contents
    k: int
    where: Filter | None

    def may_fall_short(self, rows: Header) -> bool:
        return self.where is not None or rows.changing

    def _check_k(self, rows: Header, url: str) -> None:
        if self.k > (n_rows := rows.described.n_rows) and not self.may_fall_short(rows):
            raise ValueError(f"-k is {self.k}, but {url} has only {n_rows} rows.")

    def in_files(self, rows: Contents, client: Client | None, device: str) -> Iterator[Batch]:
        self._check_k(rows.header, rows.url)
        if client is None:
            with _here(rows, self.where, device) as search:
                yield from self._batches(rows.header, search)
            return
        # One copy is enough, since a lost shard is read from the files again.
        with opened(rows, client, device, 1) as index, index._frozen() as fixed:
            yield from self.in_index(fixed, rows.url)

    def in_index(self, fixed: Index, name: str) -> Iterator[Batch]:
        """`fixed` stands for one version."""
        self._check_k(header := fixed._header(), name)
        rows = fixed._rows(self.where, has_ids(header))
        return self._batches(header, lambda Q, nearest, bar, _: rows.search(Q, nearest, bar))

    def _batches(self, rows: Header, search: Search) -> Iterator[Batch]:
        payload = sum(column.nbytes for column in rows.payload(1).values())
        size = self.k * (_NEIGHBOR_BYTES + _ID_BYTES * has_ids(rows) + payload)
        start, total = 0, self.queries.header.described.n_rows
        with Progress(None, "mgknn search") as progress:
            for block in regrouped(self.queries.excerpt(0, total).blocks(Monitor()), size):
                begin = partial(_narrow, progress, range(start, start + len(block)), total)
                begin(0, 1)
                dtype = stored_type(block.rows.dtype, "", is_coded(rows.described.dtype))
                queries = block.rows.astype(dtype, copy=False)
                queries = bits.as_queries(queries, rows.metric, self.queries.url)
                found = search(queries, Nearest(self.k), progress, begin)
                for row, _ in np.argwhere(~np.isfinite(found.keys) & (found.positions >= 0))[:1]:
                    raise ValueError(
                        f"The distances for row {start + row} of {self.queries.url} overflow "
                        "float64. Scale the data down."
                    )
                yield self._batch(rows, block, found)
                start += len(block)

    def _batch(self, rows: Header, queries: Block, found: Neighbors) -> Batch:
        whole = found.padded(self.k)
        columns = result_columns(rows.metric.shown, False, whole)
        batch = dict(zip(("distances", "positions"), columns, strict=True))
        if has_ids(rows):
            dtype = np.dtype(rows.described.schema.field(ID).type.to_pandas_dtype())
            batch["ids"] = np.full(whole.keys.shape, "" if dtype.kind == "O" else -1).astype(dtype)
            if found.width:
                real = found.positions >= 0
                batch["ids"][:, : found.width][real] = found.payload[ID][real]
        if queries.table is not None:
            batch["query_ids"] = queries.table[ID].to_numpy()
        return batch


def has_ids(header: Header) -> bool:
    return (schema := header.described.schema) is not None and ID in schema.names


def _narrow(progress: Progress, batch: range, total: int, part: int, n_parts: int) -> None:
    done = batch.start * n_parts + part * len(batch)
    progress.narrow(done, done + len(batch), total * n_parts)
    progress.step()


@dataclass(frozen=True)
class _Shard:
    """The rows of one that pass the filter."""

    searcher: Searcher
    positions: Array
    ids: Any

    def search(self, queries: Array, query_type: Nearest, monitor: Monitor) -> Neighbors:
        found = query_type.search(self.searcher, queries, monitor)
        at, payload = found.positions, {}
        if self.ids is not None:
            payload[ID] = self.ids.take(at.ravel()).to_numpy(False).reshape(at.shape)
        return replace(found, positions=self.positions[at], payload=payload)


@contextmanager
def _here(rows: Contents, where: Filter | None, choice: str) -> Iterator[Search]:
    """One shard's worth of the rows is in memory at a time."""
    device, header, known = devices.select(choice), rows.header, rows.header.described
    if device.warning:
        warnings.warn(device.warning, RuntimeWarning, stacklevel=2)
    starts = range(0, known.n_rows, max(1, settings.size("shard-size") // header.row_bytes))
    latest: dict[int, _Shard | None] = {}

    def load(start: int, monitor: Monitor) -> _Shard | None:
        block = rows.read(start, stop := min(start + starts.step, known.n_rows), monitor)
        values, table = block.rows, block.table
        positions = table[POSITION].to_numpy() if known.n_positions else np.arange(start, stop)
        ids = table[ID].combine_chunks() if has_ids(header) else None
        if where is not None:
            bits = evaluate(where, table, positions)
            passing = np.flatnonzero(np.unpackbits(bits, count=len(values), bitorder="little"))
            values, positions = values[passing], positions[passing]
            ids = None if ids is None else ids.take(passing)
        del block, table
        if not len(values):
            return None
        searcher = open_searcher(Block(values), header.metric, device, monitor, copy=False)
        return _Shard(searcher, positions, ids)

    def search(queries: Array, query_type: Nearest, progress: Progress, begin: Begin) -> Neighbors:
        best: list[Neighbors] = []
        # Begins with the shard that the last batch ended on.
        for part, start in enumerate(sorted(starts, key=lambda start: start not in latest)):
            begin(part, len(starts))
            if start not in latest:
                latest.clear()
                latest[start] = load(start, progress)
            if shard := latest[start]:
                best = [query_type.merge([*best, shard.search(queries, query_type, progress)])]
            del shard
        return best[0] if best else query_type.nothing(queries)

    try:
        yield search
    finally:
        latest.clear()
        driver.release_memory()
