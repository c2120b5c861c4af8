"""Measure large indexes on one GPU: their memory, 100 million rows, and streaming from the host.

python benchmarks/large.py     needs 40 GiB of GPU memory, and 20 GiB on the host
"""

import time
from functools import partial

import cupy as cp
from measuring import CASES, QUERIES, exact_share, gaussian, gaussian_bytes, timed, truth

import mgknn

POOL = cp.get_default_memory_pool()
N_ROWS, WIDTH, K = CASES["D"]


def rate(index, Q, expected, runs=3):
    """TFLOP/s, and a few words on the search."""
    seconds, (_, found) = timed(partial(index.search, Q, K), runs)
    flops = 2 * index.status()["rows"] * len(Q) * WIDTH / seconds / 1e12
    return flops, f"{seconds * 1e3:,.0f} ms, {exact_share(found, expected):.0%} exact"


def case_d():
    X, Q = gaussian(N_ROWS, WIDTH, 100 * QUERIES)
    before = POOL.used_bytes()
    with mgknn.Index.build(X) as index:
        beyond = (POOL.used_bytes() - before) / N_ROWS - 5 * WIDTH
        print(f"Case D keeps its rows, their int8 copy and {beyond:.1f} bytes a row")
        index.search(Q[:1], K)
        for count in QUERIES // 10, QUERIES, 10 * QUERIES, 100 * QUERIES:
            POOL.free_all_blocks()
            before, began = POOL.total_bytes(), time.perf_counter()
            index.search(Q[:count], K)
            seconds, more = time.perf_counter() - began, (POOL.total_bytes() - before) / 2**20
            print(f"  {count:,} queries: {seconds * 1e3:,.0f} ms, {more:,.0f} MiB with the result")
        return rate(index, Q[:QUERIES], truth(X, Q, K))[0]


def hundred_million(d_rate):
    X, Q = gaussian_bytes(10**8, WIDTH), gaussian_bytes(QUERIES, WIDTH, seed=1)
    expected, before = truth(X, Q, K), POOL.used_bytes()
    with mgknn.Index.build(X) as index:
        size = (POOL.used_bytes() - before) / 2**30
        flops, words = rate(index, Q, expected)
    print(f"100 million uint8 rows: {size:.1f} GiB, {words}, {flops / d_rate:.0%} of D's rate")


def streamed():
    X, Q = gaussian(2**24, WIDTH, 100_000)
    expected = truth(X, Q, K)
    with mgknn.Index.build(X) as index:
        resident, words = rate(index, Q, expected, 1)
    print(f"{len(X):,} rows and {len(Q):,} queries, resident: {words}")
    X = X.get()
    POOL.free_all_blocks()
    POOL.set_limit(X.nbytes // 3)
    with mgknn.Index.build(X, device="gpu") as index:
        flops, words = rate(index, Q, expected, 2)
    POOL.set_limit(0)
    print(f"  With room for a third of the rows: {words}, {flops / resident:.0%} of that rate")


if __name__ == "__main__":
    hundred_million(case_d())
    POOL.free_all_blocks()
    streamed()
