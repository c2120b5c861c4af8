"""Time other metrics, widths, batch sizes and kinds of data on one GPU, beside PyTorch.

    python benchmarks/variants.py [WORD ...]     only the variants whose names have such a word

Unless its name says otherwise, a variant is case A of search.py.
"""

import sys
from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import patch

import cupy as cp
import peers
from measuring import CASES, QUERIES, ceiling, exact_share, gaussian, timed, truth

import mgknn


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


HARD = [blobs, scaled_column, outliers, half_identical, trend]
VARIANTS = {
    **{metric: {"metric": metric} for metric in ("cosine", "inner_product", "manhattan")},
    **{f"width {width}": {"width": width} for width in (2, 3, 96, 100, 384, 784, 1536)},
    "1,000,003 rows": {"n_rows": 1_000_003},
    **{f"batch of {n}": {"n_queries": n} for n in (1, 8, 64, 512)},
    "batch of 1, width 768": {"n_queries": 1, "width": 768},
    **{f"k = {k}": {"k": k} for k in (1, 1000)},
    **{spoil.__name__.replace("_", " "): {"spoil": spoil} for spoil in HARD},
    "mma.sync, case D": {"n_rows": CASES["D"][0], "architecture": "sm_80"},
    "mma.sync, width 768": {"width": 768, "architecture": "sm_80"},
}


def make(n_rows, width, n_queries, spoil):
    """The queries are drawn evenly from among the rows, which then go without them."""
    data, _ = gaussian(n_rows + n_queries, width, 1)
    if spoil:
        spoil(data, cp.random.default_rng(1))
    asked = cp.zeros(len(data), bool)
    asked[1 + cp.arange(n_queries) * (len(data) // n_queries)] = True
    return data[~asked], data[asked]


def run(top, n_rows=2**20, width=128, k=10, n_queries=QUERIES, metric="euclidean", **more):
    X, Q = make(n_rows, width, n_queries, more.get("spoil"))
    expected, forced = truth(X, Q, k, metric), more.get("architecture")
    with (
        patch("mgknn.search.gpu.screens.architecture", lambda: forced) if forced else nullcontext()
    ):
        index = mgknn.Index.build(X, metric, device="gpu")
    seconds, (_, found) = timed(partial(index.search, Q, k), 3 if n_queries == QUERIES else 51)
    share = 2 * n_rows * n_queries * width / seconds / top
    cells = [f"{seconds * 1e3:.2f}", f"{share:.0%}", f"{exact_share(found, expected):.1%}", "", ""]
    with suppress(ImportError):
        if metric == "euclidean" and not forced and width <= 768:
            seconds, found = timed(
                partial(peers.pytorch(X, k), Q), 1 if n_queries == QUERIES else 9
            )
            cells[3:] = f"{seconds * 1e3:.2f}", f"{exact_share(found, expected):.1%}"
    return " | ".join(cells)


def main():
    top = ceiling()
    print(
        "| Variant | ms | Of the ceiling | Exact | PyTorch ms | Exact |\n|---|--:|--:|--:|--:|--:|"
    )
    for name, options in VARIANTS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            print(f"| {name} | {run(top, **options)} |", flush=True)
            cp.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
