"""Look for cliffs on one GPU: ``python benchmarks/cliffs.py``.

Each line changes one thing in case A step by step, and gives the ms of each step. One that is
over three times slower than one beside it is marked.
"""

from functools import partial

import cupy as cp
from measuring import QUERIES, exact_share, timed, truth
from variants import make

import mgknn


def copies(count):
    def spoil(data, rng):
        data[:] = data[rng.integers(0, len(data) // count, len(data))]

    return {"spoil": spoil}


def blobs(count, apart):
    def spoil(data, rng):
        centres = apart * rng.standard_normal((count, data.shape[1]), cp.float32)
        data += centres[rng.integers(0, count, len(data))]

    return {"spoil": spoil}


SWEEPS = {
    "width": {w: {"width": w} for w in (1, 2, 3, 4, 5, 8, 16, 33, 64, 65, 129, 257, 513, 1025)},
    "k": {k: {"k": k} for k in (1, 3, 10, 30, 100, 257, 600, 1000, 2000)},
    "batch": {n: {"n_queries": n} for n in (1, 4, 16, 65, 257, 1000, 3000)},
    "copies of each row": {n: copies(n) for n in (2, 10, 50, 250, 1000, 5000, 50_000)},
    "ten blobs, widths apart": {n: blobs(10, n) for n in (1, 3, 6, 10, 30, 100, 10_000)},
    "blobs 100 widths apart": {n: blobs(n, 100) for n in (2, 30, 50, 100, 300, 1000, 10_000)},
}


def milliseconds(width=128, k=10, n_queries=QUERIES, **more):
    X, Q = make(2**20, width, n_queries, **more)
    search = partial(mgknn.Index.build(X).search, Q, k)
    search()  # It may change its screen after this.
    seconds, (_, found) = timed(search, 3)
    assert exact_share(found, truth(X, Q[:16], k)) == 1
    return seconds * 1e3


def main():
    for name, steps in SWEEPS.items():
        times = [milliseconds(**options) for options in steps.values()]
        marks = ["!" * (t > 3 * min(times[max(0, i - 1) : i + 2])) for i, t in enumerate(times)]
        cells = (
            f"{s}: {time:.1f}{mark}" for s, time, mark in zip(steps, times, marks, strict=True)
        )
        print(f"{name} | {' | '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
