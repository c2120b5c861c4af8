"""Time what ``predict`` and tracing add to a search of case D, in this process and on a worker.

python benchmarks/overheads.py
"""

import statistics
import tempfile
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


def measure(model, Q):
    seconds = timed(partial(model.kneighbors, Q), 3)[0]
    print(f"  predict: {timed(partial(model.predict, Q), 3)[0] / seconds - 1:+.0%}")
    cost_of_tracing(partial(model.kneighbors, Q[:QUERIES]))


def main():
    n_rows, width, k = CASES["D"]
    X, Q = gaussian(n_rows, width, 10 * QUERIES)
    y, classifier = np.arange(n_rows) % 10, partial(mgknn.KNeighborsClassifier, k, device="gpu")
    print("In this process")
    print(f"  fit, with no labels: {timed(lambda: mgknn.Index.build(X).close(), 3)[0]:.2f} s")
    with classifier().fit(X, y) as model:
        measure(model, Q)
    print("On one worker, with queries from NumPy", flush=True)
    with mgknn.local_cluster(1, "gpu") as client:
        measure(classifier(client=client).fit(X, y), Q.get())


if __name__ == "__main__":
    main()
