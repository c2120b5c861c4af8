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
    here = partial(mgknn.Index.build(X, device="cpu").search, Q[:10_000])
    here()
    where = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, **where) as cluster, Client(cluster) as client:
        index = mgknn.Index.build(X, client=client, device="cpu")
        # In pairs, since a shared machine's pace drifts.
        there = partial(index.search, Q[:10_000])
        ratios = [clusters.seconds(there) / clusters.seconds(here) for _ in range(8)]
        print("10,000 queries, over the time in process:", *(f"{each:.2f}" for each in ratios))
        print(f"One query: {clusters.median_latency(index, Q):.1f} ms")
        clusters.beside(index, partial(index.search, Q), Q, 0.2)


if __name__ == "__main__":
    main()
