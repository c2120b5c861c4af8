"""What the GPU benchmarks share: the cases, the clock, the ceiling and the float64 reference."""

import functools
import importlib
import operator
import time
from contextlib import suppress
from functools import partial

import cupy as cp
import embeddings
import numpy as np

QUERIES, SAMPLE = 10_240, 256
CASES = {  # rows, width, k
    "R": (2**20, 384, 10),
    "S": (2**20, 768, 10),
    "A": (2**20, 128, 10),
    "B": (2**20, 768, 10),
    "C": (2**20, 128, 100),
    "D": (10 * 2**20, 128, 10),
}
KEYS = ["euclidean", "manhattan", "inner_product", "cosine"]

_reference = cp.RawKernel(
    r"""
    extern "C" __global__ void reference(const float* rows, const float* queries, long long width,
                                         long long n_rows, long long metric, double* out) {
      const long long row = blockIdx.x;
      double sum = 0, square = 0;
      for (long long j = 0; j < width; j++) {
        const double q = queries[j * blockDim.x + threadIdx.x], x = rows[row * width + j];
        sum += metric == 0 ? (q - x) * (q - x) : metric == 1 ? fabs(q - x) : -q * x;
        square += x * x;
      }
      out[threadIdx.x * n_rows + row] = metric == 3 ? sum / sqrt(square) : sum;
    }""",
    "reference",
)


def gaussian(n_rows, width, n_queries=QUERIES):
    rng = cp.random.default_rng(0)
    return [rng.standard_normal((n, width), np.float32) for n in (n_rows, n_queries)]


@functools.cache
def real(case):
    """The rows and queries of a case of embeddings.py, on the GPU."""
    return [cp.asarray(array) for array in embeddings.load(case)]


def gaussian_bytes(n_rows, width, seed=0):
    rng, rows = cp.random.default_rng(seed), cp.empty((n_rows, width), np.uint8)
    for start in range(0, n_rows, 2**22):
        part = rows[start : start + 2**22]
        part[:] = (128 + 32 * rng.standard_normal(part.shape, np.float32)).clip(0, 255)
    return rows


def truth(X, Q, k, metric="euclidean"):
    """The k nearest rows of a sample of the queries, by float64 direct differences."""
    columns = cp.ascontiguousarray(Q[:SAMPLE].T, np.float32)
    n_queries = columns.shape[1]
    keys, found = np.empty((n_queries, 0)), np.empty((n_queries, 0), np.int64)
    for start in range(0, len(X), 2**16):
        rows = X[start : start + 2**16].astype(np.float32, copy=False)
        table = cp.empty((n_queries, len(rows)))
        sizes = X.shape[1], len(rows), KEYS.index(metric)
        _reference((len(rows),), (n_queries,), (rows, columns, *sizes, table))
        # Only the queries that have a better row here need sorting.
        which = np.arange(n_queries)
        if start:
            which = np.flatnonzero(table.min(axis=1).get() < keys[:, -1])
        if not len(which):
            continue
        table = table[cp.asarray(which)]
        best = cp.argsort(table, axis=1)[:, :k]
        more_keys, more = np.full((n_queries, k), np.inf), np.zeros((n_queries, k), np.int64)
        more_keys[which] = cp.take_along_axis(table, best, axis=1).get()
        more[which] = best.get() + start
        keys, found = np.hstack([keys, more_keys]), np.hstack([found, more])
        order = np.lexsort((found, keys), axis=1)[:, :k]
        keys, found = (np.take_along_axis(array, order, axis=1) for array in (keys, found))
    return found


def exact_share(found, expected):
    """Of the sampled queries, those with the right set of neighbours."""
    found = cp.asnumpy(cp.asarray(found))[: len(expected)]
    return (np.sort(found) == np.sort(expected)).all(axis=1).mean()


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
    rate = 2 * 8192**3 / min(timed(partial(operator.matmul, a, a.T), 9)[0] for a in operands)
    gpu = cp.cuda.runtime.getDeviceProperties(cp.cuda.runtime.getDevice())["name"].decode()
    print(f"{gpu}; fp16 ceiling {rate / 1e12:.0f} TFLOP/s\n")
    return rate
