"""Time other metrics, widths, batch sizes and kinds of data on one GPU.

    python benchmarks/variants.py [WORD ...]     only the variants whose names have such a word

Unless its name says otherwise, a variant is case A of search.py.
"""

import gc
import sys
from contextlib import ExitStack, contextmanager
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


def unlike(change, case="R"):
    return {"case": case, "change": lambda X, Q: (X, change(Q))}


def some_zero(Q):
    return Q * (cp.arange(len(Q)) % 10 > 0)[:, None]


def shape_of(case):
    return dict(zip(("n_rows", "width", "k"), CASES[case], strict=True))


D = CASES["D"][0]
MMA = {"copies.architecture": lambda: "sm_80"}
#: What forces each of the tensor cores' screens.
SCREENS = {"fp16": {"choice.NARROW": 10**6}, "int8": {"choice._PRICE": 10**18}}
HARD = [blobs, scaled_column, outliers, half_identical, trend]
METRICS = "cosine", "inner_product", "correlation", "manhattan", "canberra", "braycurtis"
#: These also run with each screen forced.
CHOICES = {
    **{f"{case}, k = {k}": {"case": case, "k": k} for case in "RS" for k in (10, 100, 1000)},
    "R, Gaussian queries": unlike(lambda Q: gaussian(1, 384)[1]),
    "R, offset queries": unlike(lambda Q: Q + 10),
    "R, a tenth of the queries zero": unlike(some_zero),
    **{f"case {case}": shape_of(case) for case in "ABCD"},
    "k = 1000": {"k": 1000},
    **{spoil.__name__.replace("_", " "): {"spoil": spoil} for spoil in HARD},
}
VARIANTS = {
    **{
        name + suffix: options | {"force": force}
        for name, options in CHOICES.items()
        for suffix, force in {"": {}, **{f", on {n}": f for n, f in SCREENS.items()}}.items()
    },
    **{f"R, batch of {n}": {"case": "R", "n_queries": n} for n in (1, 64, 512)},
    "R, correlation": {"case": "R", "metric": "correlation"},
    "mahalanobis": {"metric": "mahalanobis"},
    "R, weighted": {"case": "R", "metric": "minkowski", "weights": True},
    **{f"R, {count} leading axes": leading_axes(count) for count in (8, 16)},
    **{metric: {"metric": metric} for metric in METRICS},
    **{
        f"{metric}, a tenth of the queries zero": unlike(some_zero, None) | {"metric": metric}
        for metric in ("canberra", "braycurtis")
    },
    "hamming": {"metric": "hamming", "spoil": codes},
    **{f"minkowski, p = {p}": {"metric": "minkowski", "p": p} for p in (0.5, 1.5, 3)},
    "haversine": {"metric": "haversine", "spoil": places, "width": 2, "n_queries": 1024},
    **{f"width {width}": {"width": width} for width in (2, 3, 96, 100, 384, 784, 1536)},
    "1,000,003 rows": {"n_rows": 1_000_003},
    **{f"batch of {n}": {"n_queries": n} for n in (1, 8, 64, 512)},
    "k = 1": {"k": 1},
    "mma.sync, R": {"case": "R", "force": MMA},
    "mma.sync, D": {"n_rows": D, "force": MMA},
    **{f"uint8, {case}": shape_of(case) | {"dtype": cp.uint8} for case in "ABCD"},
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


@contextmanager
def forcing(force):
    with ExitStack() as stack:
        for name, value in (force or {}).items():
            stack.enter_context(patch(f"mgknn.search.gpu.{name}", value))
        yield


def run(top, k=10, force=None, **more):
    X, Q, options = prepare(**more)
    few = len(Q) < QUERIES
    with forcing(force):
        search = partial(mgknn.Index.build(X, **options).search, Q, k)
        search()  # It may change its screen after this.
        seconds, (_, found) = timed(search, 101 if few else 3)
    share, exact = (
        2 * X.size * len(Q) / seconds / top,
        exact_share(found, expected(X, Q, k, options)),
    )
    return f"{seconds * 1e3:.2f} | {share:.0%} | {exact:.1%}"


def fit():
    (X, Q), pool = real("R"), cp.get_default_memory_pool()
    build = partial(mgknn.Index.build, X, "cosine")
    for name, force in {"as chosen": {}, "on fp16": SCREENS["fp16"]}.items():
        with forcing(force):
            times = [timed(call, 5)[0] * 1e3 for call in (build, lambda: build().search(Q[:1]))]
            gc.collect()
            before, index, sizes = pool.used_bytes(), build(), []
            for k in 10, 1000, 1000:
                index.search(Q, k)
                sizes.append((pool.used_bytes() - before) / len(X) - X[0].nbytes)
            index.close()
        print(f"| R, fit from the GPU, {name}; with one query | {times[0]:.1f}; {times[1]:.1f} |")
        print(f"| Its bytes beside a row, after k = 10; 1000 | {sizes[0]:.0f}; {sizes[2]:.0f} |")


def self_join(k=15):
    X, _ = real("R")
    index, best = mgknn.Index.build(X, "cosine"), truth(X, X, k + 1, "cosine")
    others = np.array([row[row != own][:k] for own, row in enumerate(best)])
    seconds, (_, found) = timed(partial(index.search, None, k), 3)
    print(f"| R, self-join | {seconds * 1e3:.0f} | | {exact_share(found, others):.1%} |")
    seconds, graph = timed(partial(mgknn.kneighbors_graph, X.get(), k, metric="cosine"), 3)
    exact = exact_share(graph.indices.reshape(-1, k), others)
    print(f"| R, kneighbors_graph | {seconds * 1e3:.0f} | | {exact:.1%} |", flush=True)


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
    for name, more in {"fit": fit, "self-join": self_join, "bits": bits}.items():
        if any(word in name for word in words):
            more()


if __name__ == "__main__":
    main()
