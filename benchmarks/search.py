"""Time exact search on one GPU beside the fp16 ceiling and the peers that are installed.

    python benchmarks/search.py [CASE ...]

Rows and queries are Gaussian float32, already on the GPU; the metric is Euclidean. Each contender
is checked on a sample of the queries against float64 direct differences.
"""

import argparse
import importlib
import operator
import time
from contextlib import suppress
from functools import partial

import cupy as cp
import numpy as np
from peers import PEERS

import mgknn

QUERIES, SAMPLE = 10_240, 256
CASES = {  # rows, width, k
    "A": (2**20, 128, 10),
    "B": (2**20, 768, 10),
    "C": (2**20, 128, 100),
    "D": (10 * 2**20, 128, 10),
}

squared_distances = cp.RawKernel(
    r"""
    extern "C" __global__ void reference(const float* rows, const float* queries, long long width,
                                         long long n_rows, double* out) {
      const long long row = blockIdx.x;
      double sum = 0;
      for (long long j = 0; j < width; j++) {
        const double gap = (double)queries[j * blockDim.x + threadIdx.x] - rows[row * width + j];
        sum += gap * gap;
      }
      out[threadIdx.x * n_rows + row] = sum;
    }""",
    "reference",
)


def truth(X, Q, k):
    """Each query's k nearest rows, by float64 direct differences."""
    columns, kept = cp.ascontiguousarray(Q.T), []
    limit = cp.full((len(Q), 1), np.inf)
    for start in range(0, len(X), 2**16):
        rows = X[start : start + 2**16]
        table = cp.empty((len(Q), len(rows)))
        squared_distances((len(rows),), (len(Q),), (rows, columns, X.shape[1], len(rows), table))
        if start == 0:
            limit = cp.sort(table, axis=1)[:, k - 1 : k]
        query, row = cp.nonzero(table <= limit)
        kept.append((query.get(), table[query, row].get(), row.get() + start))
    query, distance, row = map(np.concatenate, zip(*kept, strict=True))
    order = np.lexsort((row, distance, query))
    firsts = np.searchsorted(query[order], np.arange(len(Q)))
    return row[order[firsts[:, None] + np.arange(k)]]


def timed(function, runs):
    """The median time after one warm-up, and the last result."""
    seconds = []
    for _ in range(runs + 1):
        cp.cuda.Device().synchronize()
        began = time.perf_counter()
        result = function()
        cp.cuda.Device().synchronize()
        seconds.append(time.perf_counter() - began)
    return float(np.median(seconds[1:])), result


def ceiling():
    """FLOP/s of an 8192³ fp16 product: CuPy's, or PyTorch's if that is installed and faster."""
    a = cp.random.default_rng(0).standard_normal((8192, 8192), np.float32).astype(np.float16)
    operands = [a]
    with suppress(ImportError):
        operands.append(importlib.import_module("torch").as_tensor(a, device="cuda"))
    seconds = min(timed(partial(operator.matmul, a, a.T), 9)[0] for a in operands)
    return 2 * 8192**3 / seconds


def mgknn_search(X, k):
    index = mgknn.Index.build(X, device="gpu")
    return lambda Q: index.search(Q, k)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help="of A, B, C, D; by default all")
    cases = parser.parse_args().cases or list(CASES)
    if unknown := set(cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    top = ceiling()
    gpu = cp.cuda.runtime.getDeviceProperties(cp.cuda.runtime.getDevice())["name"].decode()
    print(f"{gpu}; fp16 ceiling {top / 1e12:.0f} TFLOP/s; {QUERIES:,} queries\n")
    print("| Case | Contender | ms | Of the ceiling | Times mgknn's | Exact queries |")
    print("|---|---|--:|--:|--:|--:|")
    absent = set()
    for case in cases:
        n_rows, width, k = CASES[case]
        rng = cp.random.default_rng(0)
        X, Q = (rng.standard_normal((n, width), np.float32) for n in (n_rows, QUERIES))
        expected, ours = np.sort(truth(X, Q[:SAMPLE], k)), None
        for name, prepare in {"mgknn": mgknn_search, **PEERS}.items():
            try:
                search = prepare(X, k)
            except ImportError:
                absent.add(name)
                continue
            seconds, found = timed(partial(search, Q), 3 if ours else 9)
            ours = ours or seconds
            exact = (np.sort(cp.asnumpy(cp.asarray(found))[:SAMPLE]) == expected).all(axis=1).mean()
            share = 2 * n_rows * QUERIES * width / seconds / top
            cells = f"{seconds * 1e3:.1f} | {share:.0%} | {seconds / ours:.1f} | {exact:.1%}"
            print(f"| {case} | {name} | {cells} |", flush=True)
            if name == "mgknn" and exact < 1:
                raise SystemExit("mgknn's answer is not exact")
            del search, found
    if absent:
        print(f"\nNot installed: {', '.join(sorted(absent))}")


if __name__ == "__main__":
    main()
