"""The screen on the tensor cores."""

from __future__ import annotations

import math

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search.gpu import masks, schedule
from mgknn.search.gpu.compiler import C_TYPES
from mgknn.search.gpu.groups import Groups
from mgknn.search.gpu.launch import TEAM, compile_ahead, kernel
from mgknn.search.gpu.lists import Lists
from mgknn.search.gpu.ordering import Ordering
from mgknn.search.gpu.screens import Scan, Scores
from mgknn.search.gpu.shapes import QUERY_BLOCK, Shape
from mgknn.search.gpu.spaces import Space
from mgknn.search.mask import Mask
from mgknn.search.monitor import Monitor


class Tiles:
    """A sorted copy of the rows, in the layout that the tensor cores read. A subclass fills it."""

    name = "tensor-core"
    query_block = QUERY_BLOCK
    occupancy = 1
    step_work = 2**44
    coarse = True
    order: Array | None

    def __init__(self, ordering: Ordering, shape: Shape, groups: Array | None) -> None:
        """`groups` numbers each tile's centre, if there are several."""
        self.shape, self._groups = shape, groups
        self._ordering, self.order = ordering, ordering.rows
        compile_ahead(shape.kernel, shape.defines)
        n_tiles = schedule.tile_count(len(ordering.rows))
        self._packed = cp.empty((n_tiles, shape.chunks, schedule.TILE, 128), np.uint8)
        self._facts = cp.empty((n_tiles, 4), np.float32)

    def _scan(
        self, queries: tuple[object, ...], lists: Lists, monitor: Monitor, mask: Mask | None
    ) -> Scan:
        """For queries that have been laid out, with their facts and their offsets."""
        shape, words, defines = self.shape, None, self.shape.defines
        if mask is not None:
            words = masks.by_slot(mask, self._ordering, self.order, monitor)
            defines = defines | {"MASKED": 1}
        scan = kernel(shape.kernel, defines, monitor, shape.shared_bytes)
        return lambda grid, tiles: scan(
            grid, shape.threads, *queries, self._packed, self._facts, self._groups,
            tiles, len(tiles), lists.thresholds, *lists.arguments, words,
        )  # fmt: skip

    def slots_for(self, k: int) -> int:
        return self._ordering.slots_for(k)


class TensorScreen(Tiles):
    """An fp16 or int8 copy of the rows, sorted so that those of a tile have nearly one bias."""

    biases: Array | None

    def __init__(
        self,
        space: Space,
        ordering: Ordering,
        groups: Groups | None,
        shape: Shape,
        whole: bool,
        monitor: Monitor,
    ) -> None:
        """If `whole`, the rows are bytes that lose nothing."""
        super().__init__(ordering, shape, groups.of_tiles if groups else None)
        self.space, (n_rows, width) = space, space.rows.shape
        self._centres = groups.centres if groups else None
        self._n_groups = len(groups.centres) if groups else 1
        self.scores = Scores.GROUPED_PRODUCTS if groups else Scores.PRODUCTS
        # The bound takes rounding errors to line up. Random ones reach this at five deviations.
        self.trust = max(0, 1 - 3.5 / math.sqrt(width)) / 2 if shape.integers and not whole else 0
        self._slack = cp.asarray(np.array(space.score_slack()))
        self._accumulation = 2.0**-30 if shape.integers else 64 * shape.chunks * 2.0**-22
        kind = {"INTEGERS": int(shape.integers), "WHOLE": int(whole)}
        self._defines = space.defines | kind | {"QUERY_BLOCK": QUERY_BLOCK}
        compile_ahead("pack_queries", self._defines | {"ROW": "float"})
        if n_rows >= schedule.GUESS_FROM:
            compile_ahead("confirm", space.defines | {"QUERY": "float"})
        self.biases = cp.empty(n_rows, np.float32)
        kernel("pack_rows", space.row_defines | kind, monitor)(
            len(self._facts), schedule.TILE * TEAM, space.rows, n_rows, width, shape.chunks,
            groups.centres if groups else space.centre, self._groups, space.frame.scale,
            self.order, space.directions, self._packed, self.biases, self._facts,
        )  # fmt: skip

    def open(
        self, queries: Array, lists: Lists, monitor: Monitor, mask: Mask | None = None
    ) -> Scan:
        space, shape, places = self.space, self.shape, self._n_groups * lists.padded
        queries = space.queries(queries, monitor)
        packed, facts = cp.cuda.alloc(places * shape.chunks * 128), cp.cuda.alloc(places * 16)
        offsets = cp.cuda.alloc(places * 4) if shape.grouped else None
        kernel("pack_queries", self._defines | {"ROW": C_TYPES[queries.dtype]}, monitor)(
            (lists.padded * TEAM // 256, self._n_groups), 256, queries, *queries.shape,
            shape.chunks, space.centre, self._centres, space.frame.scale, self._slack,
            self._accumulation, lists.k, packed, facts, offsets, lists.count_memory,
            lists.thresholds,
        )  # fmt: skip
        return self._scan((packed, facts, offsets), lists, monitor, mask)
