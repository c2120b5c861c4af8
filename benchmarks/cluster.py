"""Time case D through Dask beside the same search in this process, and what tracing adds.

python benchmarks/cluster.py [WORKERS ...]     by default 1 and 4
"""

import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy as np
from measuring import CASES, QUERIES, gaussian, timed

import mgknn


def cost_of_tracing(search, pairs=24):
    """Each traced round is set against the plain one beside it, which goes first every other time,
    because the GPU's clock drifts by more than tracing costs."""

    def seconds(traced):
        with mgknn.trace(Path(folder, "run.json")) if traced else nullcontext():
            return timed(search, 5)[0]

    with tempfile.TemporaryDirectory() as folder:
        rounds = [{traced: seconds(traced) for traced in (n % 2, 1 - n % 2)} for n in range(pairs)]
    costs = [pair[True] / pair[False] - 1 for pair in rounds]
    mean, error = statistics.mean(costs), statistics.stdev(costs) / pairs**0.5
    print(f"  {QUERIES:,} queries, traced: {mean:+.1%} with a standard error of {error:.1%}")


def rate(model, Q, callers):
    """Single queries a second."""
    with ThreadPoolExecutor(callers) as pool:
        began = time.perf_counter()
        list(pool.map(model.kneighbors, Q[: 100 + 25 * callers, None]))
        return (100 + 25 * callers) / (time.perf_counter() - began)


def measure(model, Q):
    seconds = timed(partial(model.kneighbors, Q), 5)[0]
    predicting = timed(partial(model.predict, Q), 5)[0]
    print(f"  {len(Q):,} queries: {seconds * 1e3:.0f} ms; predict {predicting / seconds - 1:+.0%}")
    cost_of_tracing(partial(model.kneighbors, Q[:QUERIES]))
    latency = timed(partial(model.kneighbors, Q[:1]), 101)[0]
    one, many = rate(model, Q, 1), rate(model, Q, 32)
    print(f"  one query: {latency * 1e3:.1f} ms; 32 callers {many:.0f}/s, {many / one:.1f} x one")
    return seconds


def main():
    n_rows, width, k = CASES["D"]
    X, Q = gaussian(n_rows, width, 10 * QUERIES)
    y, classifier = np.arange(n_rows) % 10, partial(mgknn.KNeighborsClassifier, k, device="gpu")
    print("In this process")
    print(f"  fit, with no labels: {timed(lambda: mgknn.Index.build(X).close(), 3)[0]:.2f} s")
    with classifier().fit(X, y) as model:
        here = measure(model, Q)
    for n_workers in map(int, sys.argv[1:] or (1, 4)):
        print(f"Workers: {n_workers}, queries from NumPy", flush=True)
        with mgknn.local_cluster(n_workers, "gpu") as client:
            seconds = measure(classifier(client=client, replicas=1).fit(X, y), Q.get())
        print(f"  {here / seconds:.0%} of the throughput in this process", flush=True)


if __name__ == "__main__":
    main()
