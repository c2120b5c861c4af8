"""Time other metrics, widths, batch sizes and kinds of data on one GPU, beside the peers.

    python benchmarks/variants.py [WORD ...]     only the variants whose names have such a word

Unless its name says otherwise, a variant is case A of search.py.
"""

import sys
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import cupy as cp
import peers
from measuring import CASES, QUERIES, ceiling, exact_share, gaussian, gaussian_bytes, timed, truth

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


def for_int8(data, rng):
    """A tile's largest value, about 4.1 deviations, then just fits under a power of two."""
    data *= 0.85


D = CASES["D"][0]
MMA, INT8 = {"architecture": lambda: "sm_80"}, {"fits_int8": lambda *_: True}
HARD = [blobs, scaled_column, outliers, half_identical, trend]
VARIANTS = {
    **{metric: {"metric": metric} for metric in ("cosine", "inner_product", "manhattan")},
    **{f"width {width}": {"width": width} for width in (2, 3, 96, 100, 384, 784, 1536)},
    "1,000,003 rows": {"n_rows": 1_000_003},
    **{f"batch of {n}": {"n_queries": n} for n in (1, 8, 64, 512)},
    "batch of 1, width 768": {"n_queries": 1, "width": 768},
    **{f"k = {k}": {"k": k} for k in (1, 1000)},
    **{spoil.__name__.replace("_", " "): {"spoil": spoil} for spoil in HARD},
    "mma.sync, case D": {"n_rows": D, "force": MMA},
    "mma.sync, width 768": {"width": 768, "force": MMA},
    **{
        f"{name}, case {case}": dict(zip(("n_rows", "width", "k"), shape, strict=True)) | options
        for name, options in {
            "uint8": {"dtype": cp.uint8},
            "uint8 on fp16": {"dtype": cp.uint8, "force": {"fits_int8": lambda *_: False}},
            "float32 on int8": {"spoil": for_int8, "force": INT8},
        }.items()
        for case, shape in CASES.items()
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


def run(top, n_rows=2**20, width=128, k=10, n_queries=QUERIES, metric="euclidean", **more):
    force = more.pop("force", {})
    X, Q = make(n_rows, width, n_queries, **more)
    expected, few = truth(X, Q, k, metric), n_queries < QUERIES
    with ExitStack() as stack:
        for name, function in force.items():
            stack.enter_context(patch(f"mgknn.search.gpu.tensor.{name}", function))
        index = mgknn.Index.build(X, metric, device="gpu")
    seconds, (_, found) = timed(partial(index.search, Q, k), 101 if few else 3)
    share = 2 * n_rows * n_queries * width / seconds / top
    cells = [f"{seconds * 1e3:.2f}", f"{share:.0%}", f"{exact_share(found, expected):.1%}"]
    ordinary = metric == "euclidean" and X.dtype == cp.float32 and not force
    # FlashLib compiles anew for each shape, so it runs only where it might come close. With
    # k = 1000 its first call takes minutes, if it returns.
    for peer, wanted in (peers.pytorch, width <= 768), (peers.flashlib, few or k == 1):
        cells += ["", ""]
        if ordinary and wanted:
            try:
                seconds, found = timed(partial(peer(X, k), Q), 9 if few else 1)
                cells[-2:] = f"{seconds * 1e3:.2f}", f"{exact_share(found, expected):.1%}"
            except Exception as error:
                cells[-2] = type(error).__name__
    return " | ".join(cells)


def main():
    top = ceiling()
    print("| Variant | ms | Of the ceiling | Exact | PyTorch ms | Exact | FlashLib ms | Exact |")
    print("|---" + "|--:" * 7 + "|")
    for name, options in VARIANTS.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            print(f"| {name} | {run(top, **options)} |", flush=True)
            cp.get_default_memory_pool().free_all_blocks()


if __name__ == "__main__":
    main()
