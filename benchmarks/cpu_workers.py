"""Time two CPU workers of a plain ``LocalCluster``, beside the same search in this process.

python benchmarks/cpu_workers.py
"""

from functools import partial

import clusters
import numpy as np
from distributed import Client, LocalCluster

import mgknn


def main():
    rng = np.random.default_rng(0)
    X, Q = (rng.standard_normal((count, 200)) for count in (30_000, 40_000))
    with mgknn.Index.build(X, device="cpu") as index:
        here = clusters.seconds(partial(index.search, Q[:10_000]), 3)
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **where) as cluster, Client(cluster) as client:
        index = mgknn.Index.build(X, client=client, device="cpu")
        print(f"10,000 queries in this process: {here:.2f} s")
        for name in "first", "second", "third":
            took = clusters.seconds(partial(index.search, Q[:10_000]))
            print(f"  on two workers, the {name} time: {took / here:.2f} times that")
        print(f"One query: {clusters.median_latency(index, Q):.1f} ms")
        clusters.beside(index, partial(index.search, Q), Q, 0.2)


if __name__ == "__main__":
    main()
