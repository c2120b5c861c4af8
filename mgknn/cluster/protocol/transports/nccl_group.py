"""One rank's side of an NCCL group. One thread calls all of it, and nothing else touches NCCL.

The schedule is fixed: `join`, then any number of (`broadcast`, `exchange`), then `leave`. The
operations that a step issues follow from its arguments, which are the same on every rank.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from mgknn.arrays import Array, on_gpu, to_host
from mgknn.cluster.protocol.transports.nccl_binding import Binding
from mgknn.cluster.protocol.transports.nccl_rule import Fabric
from mgknn.search.merge import merge
from mgknn.search.monitor import Monitor
from mgknn.search.neighbors import Neighbors


@dataclass(frozen=True)
class Layout:
    """The shape of one batch's partial results, which every rank must agree on. It owns no data."""

    n_queries: int
    k: int
    #: Neighbours a query on each rank: fewer than k where it has few rows, and 0 if it has none.
    widths: tuple[int, ...]
    #: The shape and type of one neighbour's entry in each payload column.
    payload: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]


@dataclass(frozen=True)
class Slice:
    """Owns one rank's share of the answer, which counts only if every rank's checksums agree."""

    found: Neighbors
    #: For each array, the checksum of what went to each rank, and of what came from each.
    sent: list[list[int]]
    received: list[list[int]]


def intact(slices: Sequence[Slice]) -> bool:
    sent = np.array([each.sent for each in slices], np.uint64)
    received = np.array([each.received for each in slices], np.uint64)
    return bool((sent == received.transpose(2, 1, 0)).all())


class NcclGroup:
    """Owns this rank's place in the group, and the buffers of the operation under way."""

    def __init__(self, binding: Binding) -> None:
        self.binding = binding
        self._rank = self._size = 0

    def join(
        self, group: bytes, rank: int, size: int, fabric: Fabric, seconds: float, monitor: Monitor
    ) -> None:
        self.leave(monitor)
        binding, self._rank, self._size = self.binding, rank, size
        binding.configure(fabric)
        there, back = (binding.xp.zeros(size, np.uint8) for _ in range(2))
        binding.checksums(there, 1, monitor)
        self._complete(lambda: binding.join(group, rank, size), seconds, monitor)
        # NCCL connects the ranks on first use, which takes longer than a batch is allowed.
        self._complete(lambda: binding.broadcast(there), seconds, monitor)
        self._complete(lambda: binding.all_to_all(there, back, size), seconds, monitor)

    def leave(self, monitor: Monitor) -> None:
        self.binding.abort()

    def _complete(self, start: Callable[[], None], seconds: float, monitor: Monitor) -> None:
        """Whatever goes wrong, NCCL is aborted while the caller still holds the buffers."""
        try:
            began = time.monotonic()
            start()
            while not self.binding.done():
                monitor.step()
                waited = time.monotonic() - began
                if waited > seconds:
                    raise TimeoutError(f"NCCL did not finish within {seconds:g} s.")
                time.sleep(min(0.005, waited / 16))
        except BaseException:
            self.leave(monitor)
            raise

    def broadcast(
        self,
        queries: Array | None,
        shape: tuple[int, ...],
        dtype: Any,
        seconds: float,
        monitor: Monitor,
    ) -> tuple[Array, int]:
        """Rank 0's `queries` on this device, and their checksum."""
        xp = self.binding.xp
        with monitor.span("broadcast"):
            here = xp.empty(shape, dtype) if queries is None else xp.array(queries, order="C")
            self._complete(lambda: self.binding.broadcast(_bytes(here)), seconds, monitor)
        return here, self.binding.checksums(_bytes(here), 1, monitor)[0]

    def exchange(
        self, mine: Neighbors | None, layout: Layout, seconds: float, monitor: Monitor
    ) -> Slice:
        """Swap slices of the partial results with every rank, and reduce this rank's."""
        binding, size, xp = self.binding, self._size, self.binding.xp
        share, width = -(-layout.n_queries // size), max(layout.widths)
        columns = [((), np.float64), ((), np.int64), *layout.payload.values()]
        outgoing = [xp.zeros((size * share, width, *shape), dtype) for shape, dtype in columns]
        incoming = [xp.empty_like(array) for array in outgoing]
        if mine is not None:
            arrays = mine.keys, mine.positions, *(mine.payload[name] for name in layout.payload)
            for padded, array in zip(outgoing, arrays, strict=True):
                padded[: layout.n_queries, : array.shape[1]] = array
        with monitor.span("exchange"):
            for send, receive in zip(map(_bytes, outgoing), map(_bytes, incoming), strict=True):
                self._complete(partial(binding.all_to_all, send, receive, size), seconds, monitor)
        sent, received = (
            [binding.checksums(_bytes(array), size, monitor) for array in side]
            for side in (outgoing, incoming)
        )
        # The last ranks' slices run past the queries, wholly so if there are few.
        count = max(0, min(share, layout.n_queries - self._rank * share))
        parts = []
        for rank, filled in enumerate(layout.widths):
            keys, positions, *rest = (a[rank * share :][:count, :filled] for a in incoming)
            if filled:
                parts.append(
                    Neighbors(keys, positions, dict(zip(layout.payload, rest, strict=True)))
                )
        with monitor.span("reduce", gpu=on_gpu(incoming[0])):
            found = merge(parts, layout.k) if count else parts[0]
        return Slice(found.map(to_host), sent, received)


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)
