"""A worker's GPU, replaced by waits as long as the measured ones and by a stated capacity.

It goes in at ``mgknn.cluster.worker.hardware.current``. Everything else on the worker is real: its
comms, files, queues, copies and merges. The answers have the right shape, but are made up.
"""

import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
from distributed import WorkerPlugin

from mgknn.cluster.protocol.messages import Room
from mgknn.cluster.worker import hardware
from mgknn.search.block import Block, Chain
from mgknn.search.devices import Device
from mgknn.search.neighbors import Neighbors

#: Rows of case D, and the seconds that an H100 takes over them: `python benchmarks/batches.py`.
ROWS_D = 10 * 2**20
BATCHES = {1: 0.89e-3, 256: 1.06e-3, 1024: 2.54e-3, 4096: 8.62e-3, 10_240: 19.9e-3, 16_384: 32e-3}
#: Seconds a query, in one process at its best. 100% is this rate, times the GPUs.
SECONDS_A_QUERY = min(seconds / count for count, seconds in BATCHES.items())
#: What a search of any number of rows takes, and what each further block of them adds.
_LAUNCHES, _BLOCK, _BLOCK_A_QUERY = 0.25e-3, 0.14e-3, 1.3e-8
#: Seconds between two steps of a search.
_STEP = 0.005


def searching(n_queries, n_rows, n_blocks):
    """Seconds."""
    on_d = np.interp(n_queries, *zip(*BATCHES.items(), strict=True)) * max(1, n_queries / 16_384)
    blocks = (n_blocks - 1) * (_BLOCK + _BLOCK_A_QUERY * n_queries)
    return _LAUNCHES + (on_d - _LAUNCHES) * n_rows / ROWS_D + blocks


class Loaded:
    """In place of a searcher. Its rows stay in the worker's files."""

    def __init__(self, gpu, block, nbytes):
        self.block, self.rows_on_gpu, self.answered = block, block.rows, Counter()
        self._gpu, self.nbytes = gpu, nbytes
        gpu.loaded[id(self)] = nbytes

    def __del__(self):
        del self._gpu.loaded[id(self)]


class EmulatedGpu(hardware.Hardware):
    def __init__(self, capacity, speed, scale):
        """Each row stands for `scale` rows, and each byte of `capacity` for as many."""
        self._capacity, self._speed, self._scale, self.loaded = capacity, speed, scale, {}
        self._keys = np.sort(np.random.default_rng().random((2**14, 16)))

    def select(self, choice):
        return Device("gpu", "emulated H100", speed=self._speed / self._scale)

    def uses_cpu(self, choice):
        return False

    def open(self, block, spec, device, monitor):
        return Loaded(self, block, spec.loaded_bytes(on_cpu=False))

    def combine(self, searchers, spec, device, monitor):
        block = Block(Chain([each.block.rows for each in searchers]))
        return Loaded(self, block, sum(each.nbytes for each in searchers))

    def search(self, query_type, searchers, queries, device, monitor):
        count, k, began = len(queries), query_type.k, time.perf_counter()
        n_rows = sum(len(each.block) for each in searchers.values()) * self._scale
        left = searching(count, n_rows, len(searchers)) / self._speed
        positions = np.tile(min(searchers) + np.arange(k), (count, 1))
        found = Neighbors(self._keys[:count, :k].copy(), positions, {}, screened=True)
        next(iter(searchers.values())).answered["emulated"] += count
        # Time that it spends waiting for its turn does not count, but oversleeping does.
        while (left := left - (time.perf_counter() - began)) > 0:
            monitor.step()
            began = time.perf_counter()
            time.sleep(min(left, _STEP))
        return found

    def room(self, worker):
        free = self._capacity - sum(list(self.loaded.values()))
        return {"gpu": Room(worker.address, free, self._capacity)}


@dataclass
class Emulate(WorkerPlugin):
    """Gives each worker an `EmulatedGpu`. Those named in `slow` run at half speed."""

    capacity: int
    scale: float
    slow: tuple = ()
    #: Than an H100.
    slower: float = 1
    name = "emulation"

    def setup(self, worker):
        speed = (0.5 if worker.name in self.slow else 1) / self.slower
        hardware.current = EmulatedGpu(self.capacity, speed, self.scale)
