"""What ``mgknn.trace`` adds to a search of case D, in this process and through one worker.

python benchmarks/trace_cost.py
"""

import statistics
import tempfile
from functools import partial
from pathlib import Path

import cupy as cp
from search import CASES, QUERIES, timed

import mgknn

ROUNDS = 5


def compare(where, search):
    """Rounds alternate, so that the GPU's clock drifts alike for both."""
    plain, traced = [], []
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(ROUNDS):
            plain.append(timed(search, 7)[0])
            with mgknn.trace(Path(folder, "run.json")):
                traced.append(timed(search, 7)[0])
    without, within = statistics.median(plain) * 1e3, statistics.median(traced) * 1e3
    print(f"{where}: {without:.2f} ms, traced {within:.2f} ms ({within / without - 1:+.1%})")


def main():
    n_rows, width, k = CASES["D"]
    with mgknn.local_cluster(1, "gpu") as client:
        rng = cp.random.default_rng(0)
        X, Q = (rng.standard_normal((n, width), cp.float32) for n in (n_rows, QUERIES))
        for where, on, queries in ("In process", None, Q), ("One worker", client, Q.get()):
            with mgknn.Index.build(X, client=on, device="gpu") as index:
                compare(where, partial(index.search, queries, k))


if __name__ == "__main__":
    main()
