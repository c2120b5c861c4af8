"""Searching rows that do not fit on the GPU: one piece travels there while another is searched."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress

import cupy as cp
import numpy as np

from mgknn.arrays import Array
from mgknn.search import driver
from mgknn.search.block import Block
from mgknn.search.monitor import Monitor
from mgknn.search.searcher import F

#: Bytes of rows in a piece, at most. If the least is too much, the search fails.
_PIECE_BYTES, _LEAST_BYTES = 2**28, 2**20
#: Each of so many threads copies so many bytes at a time, through pinned memory.
_THREADS, _STAGING_BYTES = 6, 2**23


def stream(
    block: Block, advance: Callable[[Block, int, F | None], F | None], monitor: Monitor
) -> F:
    """``advance(piece, its first row, the result so far)`` for each piece of the host's `block`.

    It gives None for want of memory, and then gets smaller pieces.
    """
    size, start, best = max(1, _PIECE_BYTES // block.rows[0].nbytes), 0, None
    with ThreadPoolExecutor(_THREADS, "mgknn-upload") as threads:
        while True:
            present = coming = None
            with suppress(MemoryError):
                coming = _Upload(block[start : start + size], threads)
                while coming:
                    present, coming = coming, None
                    if (stop := start + len(present.piece)) < len(block):
                        coming = _Upload(block[stop : stop + size], threads)
                    present.wait()
                    monitor.step()
                    if (found := advance(present.piece, start, best)) is None:
                        break
                    best, start = found, stop
            # Until their copies end, they keep the memory that smaller pieces need.
            for upload in present, coming:
                if upload:
                    upload.wait()
            present = coming = upload = None
            if best is not None and start == len(block):
                return best
            size = min(size, len(block) - start)
            if size == 1 or size * block.rows[0].nbytes <= _LEAST_BYTES:
                raise MemoryError("The GPU has no memory left for even a small piece of the rows.")
            size //= 2
            driver.release_memory()


class _Upload:
    """Each copy under way keeps the piece's memory from going back to the pool."""

    def __init__(self, block: Block, threads: Executor) -> None:
        self.piece = block.map(lambda array: cp.empty(array.shape, array.dtype))
        # The pool may have given us memory that queued kernels still use.
        cp.cuda.get_current_stream().synchronize()
        self._copies: list[Future[None]] = []
        for source, target in zip(block.arrays, self.piece.arrays, strict=True):
            step = max(1, _STAGING_BYTES // max(1, source[0].nbytes))
            for at in range(0, len(source), step):
                part = slice(at, at + step)
                self._copies.append(threads.submit(_copy, source[part], target[part]))

    def wait(self) -> None:
        while self._copies:
            self._copies.pop().result()


def _copy(source: Array, target: Array) -> None:
    with target.device:
        try:
            queue = cp.cuda.Stream(non_blocking=True)
            memory = cp.cuda.alloc_pinned_memory(source.nbytes)
        except cp.cuda.runtime.CUDARuntimeError as error:
            if error.status != driver.NO_MEMORY:
                raise
            queue, memory = cp.cuda.get_current_stream(), bytearray(source.nbytes)
        staging = np.frombuffer(memory, source.dtype, source.size).reshape(source.shape)
        staging[...] = source
        target.set(staging, queue)
        queue.synchronize()
