"""Time case D in one process by the size of the batch, as one block and as several.

    python benchmarks/batches.py

emulation.py takes its waits from these. Queries come from the host and results go there, as on a
worker.
"""

from functools import partial

from emulation import BATCHES
from measuring import CASES, gaussian, timed

from mgknn.arrays import to_host
from mgknn.search import devices, engine
from mgknn.search.block import Block
from mgknn.search.metrics import Metric
from mgknn.search.monitor import Monitor
from mgknn.search.query_types import Nearest


def main():
    n_rows, width, k = CASES["D"]
    (X, Q), gpu, monitor = gaussian(n_rows, width, max(BATCHES)), devices.select("gpu"), Monitor()

    def search(searchers, queries):
        return engine.search_all(Nearest(k), searchers, gpu.put(queries), monitor).map(to_host)

    print("| Blocks | " + " | ".join(f"{count:,}" for count in BATCHES) + " |")
    for n_blocks in 1, 10:
        starts, metric = range(0, n_rows, size := n_rows // n_blocks), Metric("euclidean")
        searchers = {
            at: engine.open_searcher(Block(X[at : at + size]), metric, gpu, monitor, copy=False)
            for at in starts
        }
        times = [timed(partial(search, searchers, Q[:count].get()), 7)[0] for count in BATCHES]
        print(f"| {n_blocks} | " + " | ".join(f"{each * 1e3:.2f}" for each in times) + " |")


if __name__ == "__main__":
    main()
