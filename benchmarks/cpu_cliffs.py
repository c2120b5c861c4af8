"""Look for cliffs in the CPU's speed: hard inputs, each metric beside scikit-learn, and sweeps.

    python benchmarks/cpu_cliffs.py [inputs] [metrics] [sweeps]

Figures are milliseconds of CPU time on one thread, the best of a few runs.
"""

import itertools
import sys
import time
from functools import partial

import numpy as np
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

import mgknn

K = 10
#: Each sweep varies one argument of `swept`.
SWEEPS = {
    "width": [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 32, 64, 128, 256],
    "k": [1, 3, 10, 30, 100, 200, 500, 1000],
    "batch": [1, 2, 4, 8, 9, 16, 32, 64, 128, 256, 512, 513],
    "copies": [1, 2, 3, 10, 30, 100, 1000, 20_000],
    "apart": [0, 10, 100, 300, 1e3, 1e4, 1e5, 1e6, 1e7, 1e9],
}


def milliseconds(call):
    times = []
    while len(times) < 5 and sum(times) < 0.1:
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times) * 1e3


def gaussian(n_rows, width, seed=0):
    return np.random.default_rng(seed).standard_normal((n_rows, width), np.float32)


def ours(X, **options):
    return mgknn.NearestNeighbors(n_neighbors=K, device="cpu", **options).fit(X)


def weighted(width, p):
    return {"p": p, "metric_params": {"w": np.linspace(0.1, 2, width)}}


def table(*columns):
    print("\n|", " | ".join(columns), "|\n|---|" + "--:|" * (len(columns) - 1))


def row(name, *figures):
    print(f"| {name} |", *(f"{figure:.1f} |" for figure in figures), flush=True)


def inputs():
    def compare(name, hard, plain):
        row(name, milliseconds(hard), milliseconds(plain))

    table("Input", "ms", "Distinct rows, ordinary queries or the plain metric, ms")
    for shape in (5000, 3), (50_000, 3), (5000, 256):
        models = ours(np.ones(shape, np.float32)), ours(gaussian(*shape))
        compare(
            "Self-join of {:,} identical rows x {}".format(*shape), *(m.kneighbors for m in models)
        )
    X, Q = gaussian(50_000, 64), gaussian(500, 64, 1)
    half = np.where(np.arange(len(X))[:, None] % 2, X[0], X)
    late = np.arange(len(X)) >= len(X) // 3
    indexes = [(mgknn.Index.build(rows, device="cpu"), rows[:500]) for rows in (half, X)]
    compare(
        "Half of 50,000 x 64 identical, the first third masked; 500 queries",
        *(partial(index.search, queries, K, where=late) for index, queries in indexes),
    )
    cosine = ours(X, metric="cosine").kneighbors
    compare("Zero vectors as cosine queries", partial(cosine, 0 * Q), partial(cosine, Q))
    canberra = ours(X, metric="canberra").kneighbors
    compare("As canberra queries", partial(canberra, 0 * Q), partial(canberra, Q))
    compare("Correlation", partial(ours(X, metric="correlation").kneighbors, Q), partial(cosine, Q))
    for width in 64, 3:
        models = ours(X[:, :width], **weighted(width, 2)), ours(X[:, :width])
        searches = (partial(model.kneighbors, Q[:, :width]) for model in models)
        compare(f"Weighted Euclidean, {width} columns", *searches)


def metrics():
    names = "euclidean sqeuclidean cosine correlation manhattan chebyshev canberra braycurtis"
    names += " hamming haversine nan_euclidean"
    for n_rows, width, n_queries in (10_000, 64, 128), (20_000, 4, 128), (50_000, 64, 1):
        cases = {name: {"metric": name} for name in names.split()} | {"p = 3": {"p": 3}}
        cases |= {f"p = {p}, weighted": weighted(width, p) for p in (1, 2, 3, 40)}
        shape = f"{n_rows:,} x {width}, {n_queries} at a time"
        table(shape, f"k = {K}: mgknn", "scikit-learn, brute", "Radius: mgknn", "scikit-learn")
        for name, options in cases.items():
            data = gaussian(n_rows + n_queries, 2 if name == "haversine" else width) / 4
            X, Q = np.split(data > 0 if name == "hamming" else data, [n_rows])
            theirs = NearestNeighbors(n_neighbors=K, algorithm="brute", **options).fit(X)
            models = ours(X, **options), theirs
            radius = float(np.median(models[0].kneighbors(Q)[0][:, -1]))
            row(
                name,
                *(milliseconds(partial(model.kneighbors, Q)) for model in models),
                *(milliseconds(partial(model.radius_neighbors, Q, radius)) for model in models),
            )
    table("10,000 x 64, 128 at a time", "k = 1000: mgknn", "scikit-learn, brute")
    X, Q = gaussian(10_000, 64), gaussian(128, 64, 1)
    for name in "euclidean", "cosine":
        models = ours(X, metric=name), NearestNeighbors(algorithm="brute", metric=name).fit(X)
        row(name, *(milliseconds(partial(model.kneighbors, Q, 1000)) for model in models))


def swept(metric, width=32, k=K, batch=128, copies=1, apart=0, n_rows=20_000):
    """Each row has so many `copies`, and 8 clusters are so many standard deviations `apart`."""
    rng = np.random.default_rng(1)
    X = gaussian(n_rows, width) + apart * rng.normal(size=(8, width))[rng.integers(8, size=n_rows)]
    X = X[rng.permutation(n_rows) // copies]
    return milliseconds(partial(mgknn.Index.build(X, metric, device="cpu").search, X[:batch], k))


def sweeps():
    for name, values in SWEEPS.items():
        table(name, *(f"{value:g}" for value in values))
        cliffs = []
        for metric in "euclidean", "cosine", "manhattan":
            row(metric, *(times := [swept(metric, **{name: value}) for value in values]))
            for pair in itertools.pairwise(zip(times, values, strict=True)):
                (quick, here), (slow, there) = sorted(pair)
                if slow > 3 * quick:
                    cliffs.append(f"{metric}: {slow / quick:.1f} times from {here:g} to {there:g}.")
        print("", *cliffs, sep="\n")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (inputs, metrics, sweeps)}
    with threadpool_limits(1):
        for name in sys.argv[1:] or parts:
            parts[name]()
