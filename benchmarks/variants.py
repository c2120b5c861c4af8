"""Time other metrics, widths, batch sizes and kinds of data on one GPU.

    python benchmarks/variants.py [WORD ...]     only the variants whose names have such a word

Unless its name says otherwise, a variant is case A of search.py.
"""

import sys
from contextlib import ExitStack
from functools import partial, reduce
from unittest.mock import patch

import cupy as cp
import numpy as np
from measuring import (
    CASES,
    KEYS,
    QUERIES,
    ceiling,
    exact_share,
    gaussian,
    gaussian_bytes,
    real,
    timed,
    truth,
)

import mgknn
from mgknn.search.metrics import Metric


def blobs(data, rng):
    data += (100 * rng.standard_normal((10, data.shape[1]), cp.float32))[
        rng.integers(0, 10, len(data))
    ]


def scaled_column(data, rng):
    data[:, 0] *= 10_000


def outliers(data, rng):
    data[:: len(data) // 5] *= 1e12


def half_identical(data, rng):
    data[rng.random(len(data)) < 0.5] = data[0].copy()


def trend(data, rng):
    data += cp.linspace(0, 100, len(data), dtype=cp.float32)[:, None]


def codes(data, rng):
    cp.rint(data, out=data)


def places(data, rng):
    data[:, 0] = cp.arcsin(rng.uniform(-1, 1, len(data)))
    data[:, 1] = rng.uniform(-3.14, 3.14, len(data))


def leading_axes(count):
    def change(X, Q):
        axes = cp.linalg.eigh(cp.cov(X[::16].T))[1][:, -count:].astype(X.dtype)
        return X @ axes, Q @ axes

    return {"case": "R", "metric": "euclidean", "change": change}


def unlike(change):
    return {"case": "R", "change": lambda X, Q: (X, change(Q))}


D = CASES["D"][0]
MMA, FP16 = {"copies.architecture": lambda: "sm_80"}, {"choice.NARROW": 10**6}
HARD = [blobs, scaled_column, outliers, half_identical, trend]
METRICS = "cosine", "inner_product", "correlation", "manhattan", "canberra", "braycurtis"
VARIANTS = {
    **{f"{case}, k = {k}": {"case": case, "k": k} for case in "RS" for k in (10, 100, 1000)},
    **{f"R, batch of {n}": {"case": "R", "n_queries": n} for n in (1, 64, 512)},
    "R, correlation": {"case": "R", "metric": "correlation"},
    "mahalanobis": {"metric": "mahalanobis"},
    "R, weighted": {"case": "R", "metric": "minkowski", "weights": True},
    **{f"R, {count} leading axes": leading_axes(count) for count in (8, 16)},
    "R, Gaussian queries": unlike(lambda Q: gaussian(1, 384)[1]),
    "R, offset queries": unlike(lambda Q: Q + 10),
    "R, a tenth of the queries zero": unlike(lambda Q: Q * (cp.arange(len(Q)) % 10 > 0)[:, None]),
    **{metric: {"metric": metric} for metric in METRICS},
    "hamming": {"metric": "hamming", "spoil": codes},
    **{f"minkowski, p = {p}": {"metric": "minkowski", "p": p} for p in (0.5, 1.5, 3)},
    "haversine": {"metric": "haversine", "spoil": places, "width": 2, "n_queries": 1024},
    **{f"width {width}": {"width": width} for width in (2, 3, 96, 100, 384, 784, 1536)},
    "1,000,003 rows": {"n_rows": 1_000_003},
    **{f"batch of {n}": {"n_queries": n} for n in (1, 8, 64, 512)},
    **{f"k = {k}": {"k": k} for k in (1, 1000)},
    **{spoil.__name__.replace("_", " "): {"spoil": spoil} for spoil in HARD},
    "mma.sync, R": {"case": "R", "force": MMA},
    "mma.sync, D": {"n_rows": D, "force": MMA},
    **{
        f"on fp16, {case}, k = {k}": {"case": case, "k": k, "force": FP16}
        for case in "RS"
        for k in (10, 100, 1000)
    },
    **{
        f"{name}, {case}": dict(zip(("n_rows", "width", "k"), CASES[case], strict=True)) | options
        for name, options in {"uint8": {"dtype": cp.uint8}, "on fp16": {"force": FP16}}.items()
        for case in "ABCD"
    },
}


def make(n_rows, width, n_queries, spoil=None, dtype=cp.float32):
    """The queries are drawn evenly from among the rows, which then go without them."""
    size = n_rows + n_queries
    data = gaussian_bytes(size, width) if dtype == cp.uint8 else gaussian(size, width, 1)[0]
    if spoil:
        spoil(data, cp.random.default_rng(1))
    asked = cp.zeros(len(data), bool)
    asked[1 + cp.arange(n_queries) * (len(data) // n_queries)] = True
    return data[~asked], data[asked]


def prepare(case=None, n_rows=2**20, width=128, n_queries=QUERIES, change=None, **more):
    """The rows, the queries, and the arguments of the index."""
    options = {
        "metric": more.pop("metric", "cosine" if case else "euclidean"),
        "p": more.pop("p", 2),
    }
    weighted = more.pop("weights", False)
    X, Q = real(case) if case else make(n_rows, width, n_queries, **more)
    X, Q = change(X, Q) if change else (X, Q[:n_queries])
    if weighted:
        options["metric_params"] = {"w": np.linspace(0.5, 2, X.shape[1])}
    if options["metric"] == "mahalanobis":
        options["metric_params"] = {"V": 0.5 ** abs(np.arange(width) - np.arange(width)[:, None])}
    return X, Q, options


def expected(X, Q, k, options):
    """Where the reference lacks the metric, mgknn's own float64 search of every row stands in."""
    if options["metric"] in KEYS:
        return truth(X, Q, k, options["metric"])
    with patch.object(Metric, "screened_as", None):
        return mgknn.Index.build(X, **options).search(Q[:32], k)[1].get()


def run(top, k=10, force=None, **more):
    X, Q, options = prepare(**more)
    few = len(Q) < QUERIES
    with ExitStack() as stack:
        for name, value in (force or {}).items():
            stack.enter_context(patch(f"mgknn.search.gpu.{name}", value))
        search = partial(mgknn.Index.build(X, **options).search, Q, k)
        search()  # It may change its screen after this.
        seconds, (_, found) = timed(search, 101 if few else 3)
    share, exact = (
        2 * X.size * len(Q) / seconds / top,
        exact_share(found, expected(X, Q, k, options)),
    )
    return f"{seconds * 1e3:.2f} | {share:.0%} | {exact:.1%}"


def self_join():
    X, _ = real("R")
    index, on_host = mgknn.Index.build(X, "cosine"), X.get()
    for name, function in {
        "R, fit from the GPU": partial(mgknn.Index.build, X, "cosine"),
        "R, self-join, k = 15": partial(index.search, None, 15),
        "R, kneighbors_graph": partial(mgknn.kneighbors_graph, on_host, 15, metric="cosine"),
    }.items():
        print(f"| {name} | {timed(function, 1)[0] * 1e3:.0f} | | |", flush=True)


def bits():
    """2²⁰ rows of 1,024 bits: half of them set under hamming, and one in 16 under jaccard."""
    rng = cp.random.default_rng(0)
    for metric, draws in ("hamming", 1), ("jaccard", 4):
        parts = [rng.integers(0, 256, (2**20 + QUERIES, 128)) for _ in range(draws)]
        X, Q = cp.split(reduce(cp.bitwise_and, parts).astype(cp.uint8), [2**20])
        search = partial(mgknn.Index.build(X, metric, packed=True).search, Q, 10)
        seconds, (_, found) = timed(search, 3)
        on_cpu = mgknn.Index.build(X.get(), metric, packed=True, device="cpu")
        exact = exact_share(found, on_cpu.search(Q[:8].get(), 10)[1])
        print(f"| bits, {metric} | {seconds * 1e3:.2f} | | {exact:.1%} |", flush=True)


def main():
    top = ceiling()
    print("| Variant | ms | Of the ceiling | Exact |\n|---|--:|--:|--:|")
    words = sys.argv[1:] or [""]
    for name, options in VARIANTS.items():
        if any(word in name for word in words):
            print(f"| {name} | {run(top, **options)} |", flush=True)
    for name, more in {"self-join": self_join, "bits": bits}.items():
        if any(word in name for word in words):
            more()


if __name__ == "__main__":
    main()
