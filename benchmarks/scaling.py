"""Measure what ten times the rows or the queries cost: in time, and in a client's memory.

    python benchmarks/scaling.py [ROWS QUERIES]     the smaller sizes; by default 100000 1000

It uses the GPU if there is one.
"""

import multiprocessing
import resource
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import dask.array as da
import numpy as np
from distributed import Client

import mgknn

WIDTH, K, RUNS = 128, 10, 5
#: Rows in a partition of a Dask input.
PARTITION = 25_000


def seconds(n_rows, n_queries):
    rng = np.random.default_rng(0)
    X, Q = (rng.standard_normal((n, WIDTH), np.float32) for n in (n_rows, n_queries))
    with mgknn.Index.build(X) as index:
        return min(timeit.repeat(partial(index.search, Q, K), number=1, repeat=RUNS))


def peak_of_a_client(address, n_rows, n_queries):
    """Bytes that this process has held at most, after a lazy fit and a lazy prediction."""
    rng, chunks = da.random.default_rng(0), (PARTITION, -1)
    X, Q = (rng.standard_normal((n, WIDTH), chunks=chunks) for n in (n_rows, n_queries))
    with Client(address), mgknn.KNeighborsClassifier(K) as model:
        model.fit(X.astype(np.float32), X[:, 0] > 0).predict(Q).mean().compute()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def main():
    n_rows, n_queries = map(int, sys.argv[1:] or (100_000, 1000))
    sizes = [(n_rows, n_queries), (10 * n_rows, n_queries), (n_rows, 10 * n_queries)]
    # A child of the fork server does not inherit this process's peak.
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), max_tasks_per_child=1)
    with fresh, mgknn.local_cluster() as client:
        measure = partial(peak_of_a_client, client.scheduler.address)
        peaks = [fresh.submit(measure, *size).result() for size in sizes]
    print("| Rows | Queries | Search in process, ms | A client's peak with Dask inputs, MiB |")
    print("|--:|--:|--:|--:|")
    for size, peak in zip(sizes, peaks, strict=True):
        print(f"| {size[0]:,} | {size[1]:,} | {seconds(*size) * 1e3:,.0f} | {peak / 2**20:.0f} |")


if __name__ == "__main__":
    main()
