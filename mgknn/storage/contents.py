"""What a saved index or a data file holds, in a form that any process can read a range of."""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from mgknn.inputs.dataset import TARGET, Description
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.storage.overlap import overlapped

#: Most bytes of rows that are read or written in one step, and so in one saved shard.
STEP_BYTES = 2**26


@dataclass(frozen=True)
class Model:
    """An estimator, apart from its index."""

    #: A name in ``mgknn.__all__``.
    kind: str
    #: Encoded by `values`, and without those that say where it runs.
    parameters: Mapping[str, Any]


@dataclass(frozen=True)
class Header:
    """Everything about an index but its rows."""

    metric: Metric
    described: Description
    #: Whether it was fitted on a Dask collection.
    lazy: bool = False
    feature_names: tuple[str | int, ...] | None = None
    model: Model | None = None

    @property
    def row_bytes(self) -> int:
        return sum(array.nbytes for array in self.empty(1).arrays)

    def empty(self, n_rows: int) -> Block:
        known, targets = self.described, self.described.targets
        payload = {TARGET: np.empty((n_rows, *targets.shape), targets.dtype)} if targets else {}
        return Block(np.empty((n_rows, known.width), known.dtype), payload)


class Part(Protocol):
    """Successive rows in a file. It pickles as a reference."""

    @property
    def n_rows(self) -> int: ...

    def blocks(self, start: int, stop: int) -> Iterator[Block]:
        """Those of its rows, checked, `STEP_BYTES` or so at a time. Raises a `Refusal` that names
        the file."""


@dataclass(frozen=True)
class Excerpt:
    """Rows `start` to `stop` of successive parts."""

    parts: Sequence[Part]
    start: int
    stop: int

    def blocks(self, monitor: Monitor) -> Iterator[Block]:
        """The next few parts are begun while one is in use."""
        jobs = (partial(_begun, blocks) for blocks in self._readers())
        for block, rest in overlapped(jobs, monitor):
            while block is not None:
                yield block
                monitor.step()
                with monitor.slow_step():  # The file may be far away.
                    block = next(rest, None)

    def _readers(self) -> Iterator[Iterator[Block]]:
        at = 0
        for part in self.parts:
            start, stop = max(0, self.start - at), min(part.n_rows, self.stop - at)
            if start < stop:
                yield part.blocks(start, stop)
            at += part.n_rows


def _begun(blocks: Iterator[Block]) -> tuple[Block | None, Iterator[Block]]:
    return next(blocks, None), blocks


def regrouped(blocks: Iterable[Block], least_row_bytes: int = 0) -> Iterator[Block]:
    """The same rows, in blocks of `STEP_BYTES`. A row counts for `least_row_bytes` or more."""
    waiting: list[Block] = []
    count = 0
    for block in blocks:
        row_bytes = max(1, least_row_bytes, sum(array[:1].nbytes for array in block.arrays))
        size = max(1, STEP_BYTES // row_bytes)
        while len(block):
            waiting.append(block[: size - count])
            block, count = block[size - count :], count + len(waiting[-1])
            if count == size:
                yield Block.concatenate(waiting)
                waiting, count = [], 0
    if waiting:
        yield Block.concatenate(waiting)


@dataclass(frozen=True)
class Contents:
    url: str
    header: Header
    parts: Sequence[Part]

    @cached_property
    def _starts(self) -> list[int]:
        return list(accumulate((part.n_rows for part in self.parts), initial=0))

    def excerpt(self, start: int, stop: int) -> Excerpt:
        first = bisect.bisect_right(self._starts, start) - 1
        last, offset = bisect.bisect_left(self._starts, stop), self._starts[first]
        return Excerpt(self.parts[first:last], start - offset, stop - offset)

    def read(self, start: int, stop: int, monitor: Monitor) -> Block:
        whole, at = self.header.empty(stop - start), 0
        for block in self.excerpt(start, stop).blocks(monitor):
            for into, array in zip(whole.arrays, block.arrays, strict=True):
                into[at : at + len(block)] = array
            at += len(block)
        return whole
