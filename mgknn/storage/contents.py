"""What a saved index or a data file holds, in a form that any process can read a range of."""

from __future__ import annotations

import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, Protocol

import numpy as np

from mgknn.inputs.dataset import TARGET, Description
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor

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

    def blocks(self) -> Iterator[Block]:
        """Checked rows, `STEP_BYTES` or so at a time. Raises a `Refusal` that names the file."""


@dataclass(frozen=True)
class Excerpt:
    """Rows `start` to `stop` of successive parts."""

    parts: Sequence[Part]
    start: int
    stop: int

    def blocks(self, monitor: Monitor) -> Iterator[Block]:
        at, blocks = 0, (block for part in self.parts for block in part.blocks())
        while at < self.stop:
            monitor.step()
            with monitor.slow_step():  # The file may be far away.
                block = next(blocks)
            if at + len(block) > self.start:
                yield block[max(0, self.start - at) : self.stop - at]
            at += len(block)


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
