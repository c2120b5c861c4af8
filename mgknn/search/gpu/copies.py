"""A block's copies for the tensor cores: in int8, in fp16, or for a while in both."""

from __future__ import annotations

import threading
from contextlib import suppress

import numpy as np

from mgknn import settings
from mgknn.arrays import Array
from mgknn.search import driver
from mgknn.search.footprint import has_tensor_copy
from mgknn.search.frame import sample_of
from mgknn.search.gpu import choice
from mgknn.search.gpu.groups import Groups
from mgknn.search.gpu.launch import Queue, architecture
from mgknn.search.gpu.ordering import Ordering
from mgknn.search.gpu.shapes import Shape, has_tensor_cores, shape_for
from mgknn.search.gpu.spaces import Space
from mgknn.search.gpu.tensor import TensorScreen
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor


def serves(rows: Array, metric: Metric) -> bool:
    return has_tensor_copy(metric, rows.shape[1]) and has_tensor_cores(architecture())


def fits_int8(rows: Array, metric: Metric) -> bool:
    """Whether the rows are bytes that stay whole. Other metrics normalise a side. Where most
    columns vary little, rounding a fractional query to whole numbers would blur too much."""
    if rows.dtype.itemsize > 1 or metric.name not in ("euclidean", "sqeuclidean"):
        return False
    return bool(np.median(sample_of(rows).std(axis=0)) >= 16)


class Copies:
    """The first is packed at fit, and the other when a search needs it and there is room.

    A screen never changes. One that is dropped here lives on in the searches that are using it.
    """

    def __init__(
        self, space: Space, ordering: Ordering, groups: Groups | None, whole: bool, monitor: Monitor
    ) -> None:
        n_rows, width = space.rows.shape
        self._space, self._ordering, self._groups, self._whole = space, ordering, groups, whole
        self.n_groups = len(groups.centres) if groups else 1
        rounds = not whole and n_rows >= choice.LEAST_ROWS and width > choice.NARROW
        #: None if there is only ever the one copy.
        self._choice = choice.Choice(n_rows) if rounds else None
        self._packing, self._fp16_used = threading.Lock(), 0
        self.int8 = self._pack(True, monitor) if rounds or whole else None
        self.fp16 = None if self.int8 else self._pack(False, monitor)

    def slots_for(self, k: int) -> int:
        return self._ordering.slots_for(k)

    def first(self, k: int, n_queries: int, monitor: Monitor) -> TensorScreen | None:
        """The quickest for such a search, of those that there is room for."""
        if (chosen := self._choice) is None:
            return self.int8 or self.fp16
        if chosen.favours_int8(k, n_queries):
            if self.int8 and chosen.clock > self._fp16_used + choice.PATIENCE:
                self.fp16 = None
            return self._get(True, monitor) or self._get(False, monitor)
        if chosen.shuns_int8 and (self.fp16 or self._has_room(False, freed=self._size(True))):
            self.int8 = None
        return self._get(False, monitor) or self.int8

    def after(self, screen: TensorScreen, monitor: Monitor) -> TensorScreen | None:
        """For the queries that it gave up."""
        return self._get(False, monitor) if self._choice and screen.shape.integers else None

    def record(self, k: int, n_queries: int, surplus: int) -> None:
        """As `Choice.record`."""
        if self._choice:
            self._choice.record(k, n_queries, surplus)

    def shed(self) -> None:
        """Keep only the smaller."""
        if self.int8:
            self.fp16 = None

    def _get(self, integers: bool, monitor: Monitor) -> TensorScreen | None:
        """None if it is not there, and there is no room for it or another thread is packing."""
        if not integers and self._choice:
            self._fp16_used = self._choice.clock
        name = "int8" if integers else "fp16"
        if not getattr(self, name) and self._packing.acquire(blocking=False):
            try:
                with suppress(MemoryError):
                    if not getattr(self, name) and self._has_room(integers):
                        setattr(self, name, self._pack(integers, monitor))
            finally:
                self._packing.release()
        return self.int8 if integers else self.fp16

    def _size(self, integers: bool) -> int:
        return len(self._space.rows) * (128 * self._shape(integers).chunks + 4)

    def _has_room(self, integers: bool, freed: int = 0) -> bool:
        """For that copy, and still for a search, if in smaller batches."""
        memory, needed = driver.gpu_memory(), self._size(integers) + settings.size("scratch") // 4
        return memory is not None and memory[0] + freed >= needed

    def _shape(self, integers: bool) -> Shape:
        width, grouped = self._space.rows.shape[1], self._groups is not None
        return shape_for(architecture(), width, integers, grouped)

    def _pack(self, integers: bool, monitor: Monitor) -> TensorScreen:
        layout = self._space, self._ordering, self._groups, self._shape(integers)
        screen = TensorScreen(*layout, self._whole, monitor)
        # Later searches may come on other streams.
        Queue(monitor).drain()
        return screen
